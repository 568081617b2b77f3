"""What other servers of language models get wrong in PEFT's files, and do not report."""

from .._files.encode import Encoded
from .._files.formats import FileFormat
from .._value.entries import Factors


class Servers(FileFormat):
    def misreadings(self, encoded: Encoded) -> list[str]:
        if encoded.origin.task != "CAUSAL_LM":
            return []
        found = []
        if encoded.config["alpha_pattern"] or encoded.config["rank_pattern"]:
            found.append(
                "SGLang and llama.cpp pass over the ranks and alphas of single layers: "
                "save with uniform=True"
            )
        whole = [key for key, entry in encoded.entries.items() if not isinstance(entry, Factors)]
        found += [
            f"SGLang drops {what}, such as {keys[0]!r}: give it the result of lx.merge"
            for what, keys in (
                ("token rows and whole tensors", whole),
                ("the factors of stacked experts and routers", encoded.parameters),
            )
            if keys
        ]
        return found

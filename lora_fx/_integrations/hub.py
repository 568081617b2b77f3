"""The Hugging Face hub: fetching an adapter's files from one commit, and its model card."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from .._errors import FileError, few, require
from .._files.formats import FileFormat, Found
from .._value.origin import Origin

CARD = "README.md"
_NAME = r"\w[\w.-]*"
_CARD = """---
{fields}
---

# LoRA adapter

A LoRA adapter in PEFT's format, saved by lora_fx. `adapter_config.json` names its base model.
Load it with `lora_fx.load(name, model)`.
"""


class Hub(FileFormat):
    def download(
        self, name: str, files: Sequence[str], revision: str | None, token: str | bool | None
    ) -> Found | None:
        is_file = name.endswith((".safetensors", ".bin", ".pt"))
        if is_file or not re.fullmatch(f"{_NAME}/{_NAME}", name):
            return None
        for file in files:
            if (weights := _fetch(name, file, revision, token)) is not None:
                break
        else:
            raise FileError(
                f"{name!r} is not a folder, and on the hub it has no {few(files)}: "
                "pass filename= or subfolder= to say where its weights are"
            )
        # The cache keeps a file at snapshots/<commit>/<its path>. Asking for the branch again could
        # give the config of a later push.
        inside = PurePosixPath(file)
        commit = weights.parents[len(inside.parts) - 1].name
        return Found(
            weights, lambda other: _fetch(name, str(inside.with_name(other)), commit, token)
        )

    def companions(self, origin: Origin) -> dict[str, str]:
        """The card by which the hub lists an adapter under its base."""
        if origin.base is None:
            return {}
        fields = ["library_name: peft", "tags:", "- lora"]
        # The hub refuses an upload whose base_model is a local path.
        if re.fullmatch(f"({_NAME}/)?{_NAME}", origin.base) and not os.path.exists(origin.base):
            fields.insert(0, f"base_model: {json.dumps(origin.base)}")  # YAML reads JSON's quoting
        return {CARD: _CARD.format(fields="\n".join(fields))}


def _fetch(name: str, file: str, revision: str | None, token: str | bool | None) -> Path | None:
    """The file, or None if the hub has said that there is no such file."""
    require("huggingface_hub", "hub", f"{name!r} is not a folder, and loading it from the hub")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(name, file, revision=revision, token=token))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client's errors have no common base
        # LocalEntryNotFoundError means "no answer, and no copy in the cache": it stands for a rate
        # limit or an outage as well. The cache remembers an earlier 404 with a special object.
        cause: BaseException = error
        if isinstance(error, errors.LocalEntryNotFoundError):
            if not isinstance(try_to_load_from_cache(name, file, revision=revision), str | None):
                return None
            cause = error.__cause__ or error
        raise FileError(
            f"{name!r} is not a folder, and the hub did not give its {file}: {_reason(cause)}"
        ) from error


def _reason(error: BaseException) -> str:
    from huggingface_hub import errors

    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated; ask for access on its page, then log in or pass token="
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision; check revision="
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private; check the name, or pass token="
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, and it is not in the cache; filename= can name one that is"
    if status in (401, 403):
        return f"access was refused (HTTP {status}); log in, or pass a token= that may read it"
    if status == 429:
        return "its rate limit was reached (HTTP 429); try again later"
    if status >= 500:
        return f"it has an outage (HTTP {status}); try again later"
    return f"the request failed with {type(error).__name__}: {str(error).strip()!r:.300}"

"""The counts and the lists, as Markdown."""

from collections import Counter

import torch
import transformers

from .examine import CRASHED, NOT_BUILT, PASSES, REFUSED, SKIPPED, SLOWLY, WRONG

OUTCOMES = (PASSES, REFUSED, WRONG, CRASHED)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def summary(records):
    outcomes = Counter(record["outcome"] for record in records.values())
    by_check = {}
    for record in records.values():
        for check, result in record.get("checks", {}).items():
            by_check.setdefault(check, Counter())[result["outcome"]] += 1
    columns = (PASSES, SLOWLY, *OUTCOMES[1:], SKIPPED)
    experts, text_only, seconds = (
        sum(record.get(key, 0) for record in records.values())
        for key in ("experts", "text_only", "seconds")
    )
    parts = [
        f"{len(records)} architectures of transformers {transformers.__version__} on torch "
        f"{torch.__version__}, in {seconds:.0f} s of one process each. {experts} have fused "
        f"experts, and {text_only} multimodal ones ran on text alone.",
        _table(["Outcome", "Architectures"], [(o, outcomes[o]) for o in (*OUTCOMES, NOT_BUILT)]),
        _table(["Check", *columns], [(k, *(n[c] for c in columns)) for k, n in by_check.items()]),
    ]
    return "\n\n".join([*parts, *_sections(records, (WRONG, CRASHED))])


def full_report(records):
    sections = [*_sections(records, (REFUSED,)), _slow(records)]
    sections += _sections(records, (NOT_BUILT, PASSES))
    return "\n\n".join([summary(records), *sections]) + "\n"


def _slow(records):
    lines = []
    for name, record in records.items():
        slow = [k for k, result in record.get("checks", {}).items() if result["outcome"] == SLOWLY]
        lines += [f"- `{name}` {', '.join(slow)}"] if slow else []
    return "\n".join(["## Once for each adapter", "", *lines])


def _sections(records, outcomes):
    for outcome in outcomes:
        found = {name: r["reason"] for name, r in records.items() if r["outcome"] == outcome}
        if found:
            lines = [f"- `{name}` {reason}".rstrip() for name, reason in found.items()]
            yield "\n".join([f"## {outcome.capitalize()}", "", *lines])

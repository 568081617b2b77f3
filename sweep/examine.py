"""All the checks of one architecture, as a record that JSON can hold."""

import traceback

import torch

import lora_fx as lx

from .build import NotBuilt, build, described
from .checks import CHECKS, NARROWING, NotApplicable, fullgraph, off, on, ordinary_rows
from .inputs import IMAGES, SOUNDS, takes_media
from .outputs import WrongResult
from .scores import log_probs
from .subject import Subject

PASSES, REFUSED, WRONG, CRASHED, NOT_BUILT = "passes", "refused", "wrong", "crashed", "not built"
SLOWLY = "passes slowly"  # of one check, which had to run a part once for each adapter
SKIPPED = "not applicable"  # of one check, and never of an architecture


@torch.no_grad()
def examine(name, compiles, announce=lambda step: None):
    """`announce` hears of each step with lora_fx in it, so that a hang can be laid at its door."""
    try:
        model, rows = build(name)
    except NotBuilt as error:
        return {"outcome": NOT_BUILT, "reason": str(error)}
    announce("init")
    subject = Subject(model, rows)
    record = {"class": type(model).__name__, "inputs": list(rows[0]), "experts": subject.experts}
    record["text_only"] = takes_media(model) and not {*IMAGES, *SOUNDS} & rows[0].keys()
    checks = record["checks"] = {"init": _attempt(Subject.make_adapters, subject)}
    for check in (*CHECKS, log_probs) if subject.layers else ():
        if check is ordinary_rows and checks["rows"]["outcome"] in (PASSES, SKIPPED):
            checks[check.__name__] = checks["rows"]  # which had these layers and more
        elif compiles or check is not fullgraph:
            announce(check.__name__)
            layers = subject.layers
            checks[check.__name__] = _attempt(check, subject)
            subject.layers = subject.layers if check in NARROWING else layers
        if check is on and checks["on"]["outcome"] == SKIPPED:
            return {"outcome": NOT_BUILT, "reason": checks["on"]["reason"]}
    for outcome in (WRONG, CRASHED, REFUSED):
        for step, result in checks.items():
            if result["outcome"] == outcome:
                return {"outcome": outcome, "reason": f"{step}: {result['reason']}"} | record
    return {"outcome": PASSES, "reason": ""} | record


def _attempt(check, subject):
    """A refusal of one layer must not hide the rest, so the check runs again without it."""
    refusals = []
    while True:
        try:
            if not subject.layers and check is not Subject.make_adapters:
                raise NotApplicable("every layer has been refused")
            subject.forward.plan.warned_apart = False
            check(subject)
            result = {"outcome": SLOWLY if subject.forward.plan.warned_apart else PASSES}
        except lx.LoraError as error:
            key = subject.leave_out(error)
            is_linear = key is None or subject.is_linear(key)
            refusals.append({"layer": key, "linear": is_linear, "reason": described(error)})
            if key is not None:
                continue
            result = {"outcome": REFUSED}
        except NotApplicable as error:
            result = {"outcome": SKIPPED, "reason": str(error)}
        except WrongResult as error:
            if check is not off and not subject.is_steady():
                return {"outcome": SKIPPED, "reason": "rounding alone changes its dense outputs"}
            return {"outcome": WRONG, "reason": str(error)}
        except Exception as error:
            trace = traceback.format_exc()
            return {"outcome": CRASHED, "reason": described(error), "traceback": trace}
        if refusals:
            return {"outcome": REFUSED, "reason": refusals[0]["reason"], "refusals": refusals}
        return result

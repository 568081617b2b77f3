"""Adapters of unlike kinds, to put in one bank."""

import lora_fx as lx
from lora_fx.testing import randomized


def mixed(model, head):
    options = [
        {"rank": 2, "alpha": 5},
        {"rank": 5, "dora": True, "dropout": 0.1},
        {"rank": 3, "lora_bias": True, "bias": "all", "full": head},
    ]
    if model.main_input_name == "input_ids":
        options += [{"targets": None, "tokens": list(range(3, count))} for count in (30, 50)]
    return [randomized(lx.init(model, **o), seed, 0.1) for seed, o in enumerate(options)]

"""`Trainer` on each rank of `accelerate launch`: launched_trainer.py FOLDER CASE...

For each case it trains, saves, and resumes from half-way, and the first rank writes the losses.
"""

import functools
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import transformers as T
from accelerate.state import AcceleratorState, DistributedType, PartialState
from torch import distributed as dist
from torch.distributed.fsdp import _optim_utils

import lora_fx as lx
from lora_fx.testing import randomized
from tests.helpers.zoo import batch

STEPS = 4
ROWS = [{"input_ids": ids, "labels": ids} for ids in batch("llama", 16, 8)["input_ids"]]
# The base's dtype, the options of lx.init, and those of accelerate's FSDP plugin.
CASES = {
    "plain": (torch.float32, {"alpha": 4}, {}),
    "bf16": (torch.bfloat16, {}, {}),
    "tied rows": (torch.float32, {"tokens": [5, 9, 20], "full": "norm", "dora": True}, {}),
    "sharded files": (torch.float32, {}, {"state_dict_type": "SHARDED_STATE_DICT"}),
    "checkpointed": (torch.float32, {}, {"activation_checkpointing": True}),
    "unfrozen": (torch.float32, {}, {}),
    "original parameters": (torch.float32, {"tokens": [5, 9, 20]}, {"use_orig_params": True}),
}


def start(folder, case, rank=0):
    """The bound model. Only the first rank has the right values, as under efficient loading."""
    dtype, options, _ = CASES[case]
    model = T.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=dtype)
    model.requires_grad_(False)
    for module in model.modules() if rank else ():
        if module._parameters:
            module.to("meta")
    model.tie_weights()
    torch.manual_seed(rank)
    bound = lx.bind(model, randomized(lx.init(model, rank=2, **options), size=0.1))
    bound.model.norm.weight.requires_grad_(case == "unfrozen")
    return bound


def arguments(folder, rows, **options):
    fixed = {"max_steps": STEPS, "save_steps": STEPS // 2, "learning_rate": 1e-2, "use_cpu": True}
    quiet = {"logging_steps": 1, "report_to": [], "disable_tqdm": True}
    return T.TrainingArguments(folder, per_device_train_batch_size=rows, **fixed | quiet | options)


def losses(trainer, checkpoint=None):
    trainer.train(checkpoint)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def let_accelerate_use_fsdp_on_the_cpu():
    """accelerate turns FSDP on only for accelerators. This lifts that, and changes nothing else."""
    plain = AcceleratorState.__init__

    @functools.wraps(plain)
    def init(self, *args, fsdp_plugin=None, **kwargs):
        plain(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            # To FSDP, accelerate's "cpu:0" is not the device that the weights are on.
            changed = {"distributed_type": DistributedType.FSDP, "device": torch.device("cpu")}
            PartialState._shared_state.update(changed)
            vars(self).update(changed, fsdp_plugin=fsdp_plugin)

    AcceleratorState.__init__ = init
    if os.environ["FSDP_VERSION"] == "1":
        # It and torch both refuse to send the first rank's weights to the others on a CPU.
        os.environ["FSDP_SYNC_MODULE_STATES"] = os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "0"
        check = "torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states"
        mock.patch(check).start()
        # To save, torch moves each unit to the CPU and frees it where it was, which is the CPU.
        mock.patch("torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu", nullcontext).start()
        # It also counts on `.cpu()` to copy each of Adam's moments out of a buffer that it reuses.
        unflatten = _optim_utils._unflatten_orig_param_states
        _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)


def fsdp_trainer(folder, case):
    settings = arguments(folder / case, rows=2)
    with mock.patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="true"):
        bound = start(folder, case, dist.get_rank())
    trainer = T.Trainer(bound, settings, train_dataset=ROWS)
    plugin, options = trainer.accelerator.state.fsdp_plugin, CASES[case][2]
    vars(plugin).update(options)
    if "state_dict_type" in options:
        plugin.state_dict_config = plugin.optim_state_dict_config = None
        plugin.set_state_dict_type(options["state_dict_type"])
    if plugin.fsdp_version == 1:  # what accelerate sets on an accelerator
        plugin.sync_module_states = True
        plugin.param_init_fn = lambda module: module.to_empty(device="cpu", recurse=False)
    else:
        assert plugin.cpu_ram_efficient_loading
    return trainer


def let_accelerate_use_deepspeed_on_the_cpu():
    """Given no accelerator and no `use_cpu`, it would take each rank for a run of its own."""
    import deepspeed

    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    vars(deepspeed.ops)["__compatible_ops__"] = {}  # gloo will do: compile no collectives


def zero_settings(stage):
    sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {**dict.fromkeys(sizes, "auto"), "zero_optimization": {"stage": stage}}


def zero_trainer(folder, case):
    settings = arguments(folder / case, rows=2, use_cpu=False, deepspeed=zero_settings(2))
    return T.Trainer(start(folder, case), settings, train_dataset=ROWS)


def zero3_refusals(folder):
    """What each way of meeting ZeRO-3 raises."""
    bound, ids = start(folder, "plain"), ROWS[0]["input_ids"][None]
    adapter = bound.adapter.clone()
    settings = arguments(folder / "zero3", rows=2, use_cpu=False, deepspeed=zero_settings(3))
    model = T.AutoModelForCausalLM.from_pretrained(folder / "base").requires_grad_(False)
    assert model.lm_head.weight.numel() == 0  # the settings make transformers partition it
    ways = {
        "init": lambda: lx.init(model),
        "init whole": lambda: lx.init(model, None, full="norm"),
        "init rows": lambda: lx.init(model, None, tokens=[5]),
        "load": lambda: lx.load(folder / "plain" / "last", model),
        "bind": lambda: lx.bind(model, adapter),
        "functional": lambda: lx.functional(model)(adapter, ids),
        "merge": lambda: lx.merge(model, adapter),
        "train": lambda: T.Trainer(bound, settings, train_dataset=ROWS).train(),
        "adapter": lambda: bound.adapter,
        "save": lambda: lx.save(bound, folder / "empty"),
        "save_pretrained": lambda: bound.save_pretrained(folder / "empty"),
    }
    messages = dict.fromkeys(ways, "nothing was raised")
    for name, way in ways.items():
        try:
            way()
        except lx.LoraError as error:
            messages[name] = str(error)
    return messages


def main(folder, cases):
    is_fsdp = "FSDP_VERSION" in os.environ
    (let_accelerate_use_fsdp_on_the_cpu if is_fsdp else let_accelerate_use_deepspeed_on_the_cpu)()
    make, results = fsdp_trainer if is_fsdp else zero_trainer, {}
    for case in cases:
        trainer = make(folder, case)
        results[case] = {"losses": losses(trainer), "class": type(trainer.model_wrapped).__name__}
        lx.save(trainer.model_wrapped, folder / case / "last")
        dist.barrier()
        halfway = folder / case / f"checkpoint-{STEPS // 2}"
        results[case]["resumed"] = losses(make(folder, case), str(halfway))
    if not is_fsdp:
        results["zero3"] = zero3_refusals(folder)
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.barrier()
    # FSDP keeps the process group alive, and a gloo thread that frees a tensor while Python shuts
    # down aborts the process.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

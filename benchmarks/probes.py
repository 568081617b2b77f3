"""Measurements that each need a process to themselves. Each prints one number."""

import gc
import re
import sys
import time
from pathlib import Path

import torch
import transformers
from torch import distributed as dist

import lora_fx as lx

from .race import row_losses
from .setting import Setting, with_peft


@torch.no_grad()
def first_call(setting, who, layers):
    """Seconds. A trivial graph goes first, to pay for what any process's first compile does."""
    setting.compile(lambda x: (x + 1).sum())(torch.ones(64, device=setting.device))
    model, ids = setting.model(int(layers)), setting.ids(1, 1)
    (adapter,) = setting.adapters(model, 1)
    if who == "blocks":
        lx.compile_blocks(model, fullgraph=True, **setting.compile_options())
    if who in ("whole", "blocks"):
        forward, arguments = lx.functional(model), (adapter, ids)
    else:
        forward, arguments = with_peft(model, [adapter]) if who == "peft" else model, (ids,)
    forward = forward if who == "blocks" else setting.compile(forward)
    start = time.perf_counter()
    forward(*arguments)
    return time.perf_counter() - start


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _peak(setting, model, step):
    """MiB: the weights that the model holds, plus the most that a step adds to the process."""
    tensors = {}
    for parameter in model.parameters():
        local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        inner = [getattr(local, name) for name in getattr(local, "tensor_data_names", ())]
        for t in inner or [
            local,
            *getattr(getattr(local, "quant_state", None), "__dict__", {}).values(),
        ]:
            if isinstance(t, torch.Tensor):
                tensors[t.data_ptr()] = t.nbytes
    step()  # pages the weights in, and lets libraries set up their workspaces
    gc.collect()
    if setting.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() / 2**20
    Path("/proc/self/clear_refs").write_text("5")  # Linux: reset the high-water mark
    before = _status("VmRSS")
    step()
    return sum(tensors.values()) / 2**20 + _status("VmHWM") - before


def training_memory(setting, who):
    options = {}
    if who == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4"
        )
    elif who == "int8":
        from torchao.quantization import Int8WeightOnlyConfig

        options["quantization_config"] = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    model = setting.model(
        None, **options | ({"device_map": setting.device} if options else {})
    ).train()
    (adapter,), ids = setting.adapters(model, 1), setting.ids(1, 64)
    if who == "peft":
        model = with_peft(model, [adapter])
        return _peak(setting, model, lambda: row_losses(model(ids)).sum().backward())
    bound = lx.bind(model, adapter)
    return _peak(setting, bound, lambda: row_losses(bound(ids)).sum().backward())


def loss_memory(setting, who, checkpointing):
    """A language model's loss, with dropout. Both libraries' adapters have the base's dtype."""
    model, ids = setting.model(None, head=True).train(), setting.ids(2, 512)
    (adapter,) = setting.adapters(model, 1, dropout=0.05)
    adapter = adapter.detach().to(setting.dtype).requires_grad_()
    if checkpointing == "True":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if who == "ours":
        bound = lx.bind(model, adapter)
        return _peak(setting, bound, lambda: (-bound.log_probs(ids).mean()).backward())
    wrapped, options = with_peft(model, [adapter]).train(), {"labels": ids, "use_cache": False}
    if who == "fused":
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(wrapped.get_base_model())
        options["fused_lm_head"] = True
    return _peak(setting, wrapped, lambda: wrapped(ids, **options).loss.backward())


def _mesh(setting, rank, size, folder):
    setting.device = "cpu"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=int(size))
    return dist.init_device_mesh("cpu", (int(size),))


def sharded_memory(setting, *world):
    from torch.distributed.fsdp import fully_shard

    mesh, model = _mesh(setting, *world), setting.model(None)
    adapter = lx.distribute(setting.adapters(model, 1)[0], mesh, shard=True)
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    for unit in (*blocks, model.get_input_embeddings(), model):
        fully_shard(unit, mesh=mesh)
    return _peak_of_rank(setting, model, adapter)


def split_memory(setting, *world):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    setting.wide = True
    mesh, model = _mesh(setting, *world), setting.model()
    plan = {
        "embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "layers.*.self_attn.o_proj": RowwiseParallel(),
        "layers.*.mlp.gate_proj": ColwiseParallel(),
        "layers.*.mlp.up_proj": ColwiseParallel(),
        "layers.*.mlp.down_proj": RowwiseParallel(),
    }
    parallelize_module(model, mesh, plan, src_data_rank=None).requires_grad_(False)
    return _peak_of_rank(setting, model, setting.adapters(model, 1)[0])


def _peak_of_rank(setting, model, adapter):
    forward, ids = lx.functional(model), setting.ids(1, 64)

    def step():
        off = row_losses(forward(adapter, ids, enabled=False))
        (row_losses(forward(adapter, ids)) - off).sum().backward()

    peak = _peak(setting, model, step)
    dist.destroy_process_group()
    return peak


if __name__ == "__main__":
    name, device, quick, wide, probe, *arguments = sys.argv[1:]
    setting = Setting(name, device, quick == "True", wide=wide == "True")
    print(globals()[probe](setting, *arguments))

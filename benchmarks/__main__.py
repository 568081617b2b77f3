import argparse
import logging
from pathlib import Path

NAMES = {
    "serving": ["decode", "eager", "bank", "swaps", "generate", "growth"],
    "training": ["train", "train_many", "per_example", "saved"],
    "costs": ["first_call", "memory", "sharded_memory"],
}


def main(argv=None):
    modules = {name: module for module, names in NAMES.items() for name in names}
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="lora_fx beside its peers."
    )
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(modules)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--quick", action="store_true", help="a smoke test; its figures mean nothing"
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args(argv)
    if unknown := set(options.workloads) - set(modules):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {', '.join(modules)}")

    import importlib

    import torch
    import transformers

    from . import report
    from .setting import Setting

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    logging.getLogger("transformers").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    setting, rows = Setting(options.model, options.device, options.quick), []
    names = options.workloads or list(modules)
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", flush=True)
        torch.compiler.reset()
        measured = list(
            getattr(importlib.import_module(f"benchmarks.{modules[name]}"), name)(setting)
        )
        report.write(options.out, setting, {name: measured})
        rows += measured
    print(f"\n{report.table(rows)}\n\nWritten to {options.out}")


if __name__ == "__main__":
    main()

import argparse
import ast
import logging
from pathlib import Path

PLACES = {"serving": -2, "training": -1, "costs": 1}  # in the report; other files go between


def workloads():
    """The module of each workload: any public function here that takes `setting` and yields rows.

    The files are read and not imported, so that one workload starts without the others' packages.
    """
    found = {}
    paths = sorted(Path(__file__).parent.glob("[!_]*.py"))
    for path in sorted(paths, key=lambda path: PLACES.get(path.stem, 0)):
        for node in ast.parse(path.read_text()).body:
            if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
                continue
            yields = any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in ast.walk(node))
            if yields and [argument.arg for argument in node.args.args] == ["setting"]:
                if node.name in found:
                    raise ValueError(f"two workloads are named {node.name!r}")
                found[node.name] = path.stem
    return found


def main(argv=None):
    modules = workloads()
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="lora_fx beside its peers."
    )
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(modules)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--quick", action="store_true", help="a smoke test; its figures mean nothing"
    )
    parser.add_argument("--seconds", type=float, help="time each race for this long at most")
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
    setting, rows = Setting(options.model, options.device, options.quick, options.seconds), []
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

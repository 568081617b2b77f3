import argparse
import ast
import importlib
import logging
import sys
import time
from pathlib import Path

from . import offline

PLACES = {"serving": -2, "training": -1, "costs": 1}  # in the report; other files go between
WIDE = ["decode", "eager", "bind", "bank", "train", "batching", "experts", "packed", "first_call"]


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


def _parser(modules):
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="lora_fx beside its peers."
    )
    add = parser.add_argument
    add("workloads", nargs="*", help=f"default: all of {', '.join(modules)}")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--device", default="cpu", choices=["cpu", "cuda"])
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--wide", action="store_true", help=f"random models of width 2,048: {', '.join(WIDE)}")
    kind("--offline", action="store_true", help=f"for a GPU: {', '.join(offline.NAMES)}")
    add(
        "--deadline",
        type=float,
        help=f"with --offline, skip what is left after these seconds (default: {offline.DEADLINE})",
    )
    add("--quick", action="store_true", help="a smoke test; its figures mean nothing")
    add("--seconds", type=float, help="time each race for this long at most")
    add("--out", type=Path, default=Path("build/bench"))
    return parser


def _run(setting, results, modules, names):
    import torch

    from .results import failure

    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", flush=True)
        torch.compiler.reset()
        start = time.perf_counter()
        try:
            module = importlib.import_module(f"benchmarks.{modules[name]}")
            for row in getattr(module, name)(setting):
                results.add(name, row)
        except Exception:
            results.add(name, failure(name))
        else:
            results.finish(name)
        print(f"  {name} took {time.perf_counter() - start:.0f} s", flush=True)


def main(argv=None):
    """Returns the exit status, which is 1 if anything failed."""
    modules, start = workloads(), time.monotonic()
    parser = _parser(modules)
    options = parser.parse_args(argv)
    known = offline.NAMES if options.offline else WIDE if options.wide else list(modules)
    if unknown := set(options.workloads) - set(known):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {', '.join(known)}")
    if options.offline and options.device == "cpu" and not options.quick:
        parser.error("--offline builds a model of 8B parameters: add --device cuda, or --quick")
    if options.deadline is not None and not options.offline:
        parser.error("--deadline goes with --offline")

    import torch
    import transformers

    from . import report
    from .results import Results, describe
    from .setting import Setting

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    logging.getLogger("transformers").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    model, names = offline.MODELS if options.offline else options.model, options.workloads or known
    setting = Setting(
        model, options.device, options.quick, options.seconds, options.wide, options.offline
    )
    results = Results(options.out, describe(setting), options.wide, known)
    if options.offline:
        from .offline.run import run

        allowed = offline.DEADLINE if options.deadline is None else options.deadline
        run(setting, results, names, start + allowed)
    else:
        _run(setting, results, modules, names)
    results.draw()
    print(f"\n{report.summary(results.new)}\n\nWritten to {options.out}")
    return int(any("error" in row for row in results.new))


if __name__ == "__main__":
    sys.exit(main())

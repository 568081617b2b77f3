import argparse
import ast
import importlib
import logging
import sys
import time
from contextlib import nullcontext
from pathlib import Path

PLACES = {"serving": -2, "training": -1, "costs": 1}  # in the report; other files go between
WIDE = ["decode", "eager", "bind", "bank", "train", "batching", "experts", "packed", "first_call"]
OFFLINE_MODELS = "Random models shaped like Llama-3-8B, and like 4 layers of Qwen3-30B-A3B"
DEADLINE = 450  # seconds, which leaves half a minute of the eight to start and to end


def workloads(offline=False):
    """The module of each workload: any public function here that takes `setting` and yields rows.

    The files are read and not imported, so that one workload starts without the others' packages.
    Those whose names start with "offline" have the workloads of `--offline`, and no others.
    """
    found = {}
    paths = sorted(Path(__file__).parent.glob("[!_]*.py"))
    paths = [path for path in paths if path.stem.startswith("offline") == offline]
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


def _parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="lora_fx beside its peers."
    )
    add = parser.add_argument
    add("workloads", nargs="*", help=f"default: all of {', '.join(workloads())}")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--device", default="cpu", choices=["cpu", "cuda"])
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--wide", action="store_true", help=f"random models of width 2,048: {', '.join(WIDE)}")
    kind("--offline", action="store_true", help=f"for a GPU: {', '.join(workloads(True))}")
    add("--deadline", type=float, help=f"seconds for --offline (default: {DEADLINE})")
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
    parser, start = _parser(), time.monotonic()
    options = parser.parse_args(argv)
    modules = workloads(options.offline)
    known = WIDE if options.wide else list(modules)
    if unknown := set(options.workloads) - set(known):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {', '.join(known)}")
    if options.offline and options.device == "cpu" and not options.quick:
        parser.error("--offline builds a model of 8B parameters: add --device cuda, or --quick")
    if options.deadline is not None and not options.offline:
        parser.error("--deadline goes with --offline")

    import torch
    import transformers

    from . import report
    from .graphs import own_stream
    from .results import Results, describe
    from .setting import Setting

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    logging.getLogger("transformers").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    setting = Setting(options.model, options.device, options.quick, options.seconds, options.wide)
    if options.offline:
        setting.name, setting.offline = OFFLINE_MODELS, True
        setting.deadline = start + (DEADLINE if options.deadline is None else options.deadline)
    results = Results(options.out, describe(setting), options.wide, known)
    with own_stream(setting.device) if options.offline else nullcontext():
        _run(setting, results, modules, options.workloads or known)
    results.draw()
    print(f"\n{report.summary(results.new)}\n\nWritten to {options.out}")
    return int(any("error" in row for row in results.new))


if __name__ == "__main__":
    sys.exit(main())

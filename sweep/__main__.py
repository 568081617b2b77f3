"""The command. Each result is saved as it comes, so a run that was stopped can be resumed."""

import argparse
import gc
import json
import os
import sys
import warnings
import zlib
from pathlib import Path

# Some default configs name a backbone on the hub. This must be set before the library is imported.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers

from .build import architectures
from .examine import CRASHED, WRONG, examine
from .report import full_report, summary
from .runner import run_each


def parse(argv):
    parser = argparse.ArgumentParser(
        prog="python -m sweep", description=sys.modules["sweep"].__doc__
    )
    add = parser.add_argument
    add("names", nargs="*", help="model types, such as llama or whisper (default: all)")
    add("--resume", action="store_true", help="keep the results that are already saved")
    add("--out", type=Path, default=Path("build/sweep"), help="default: build/sweep")
    add("--jobs", type=int, default=1, help="architectures at a time (default: 1)")
    add("--timeout", type=float, default=300, help="seconds for each (default: 300)")
    add("--compile-every", type=int, default=20, metavar="N", help="about 1 in N; 0 for none")
    options = parser.parse_args(argv)
    if unknown := sorted(set(options.names) - architectures().keys()):
        parser.error(f"transformers has no model type {', '.join(unknown)}")
    if options.jobs < 1 or options.timeout <= 0 or options.compile_every < 0:
        parser.error("--jobs and --timeout must be positive, and --compile-every 0 or more")
    return options


def main(argv=None):
    options = parse(argv)
    torch.set_num_threads(1)  # the models are tiny, and a pool of threads does not survive a fork
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")

    files = {name: options.out / f"{name}.json" for name in options.names or architectures()}
    options.out.mkdir(parents=True, exist_ok=True)
    for file in () if options.resume else files.values():
        file.unlink(missing_ok=True)
    waiting = [name for name, file in files.items() if not file.exists()]

    def job(name, announce):
        every = options.compile_every
        return examine(name, every and zlib.crc32(name.encode()) % every == 0, announce)

    if len(waiting) > 10:  # so that each process does not import the same things again
        examine("llama", compiles=bool(options.compile_every))
    gc.freeze()
    for name, record in run_each(job, waiting, options.jobs, options.timeout):
        draft = files[name].with_suffix(".part")
        draft.write_text(json.dumps(record, indent=1))
        draft.replace(files[name])
        print(f"{name:40} {record['outcome']:10} {record['reason'][:120]}".rstrip(), flush=True)

    records = {name: json.loads(file.read_text()) for name, file in files.items()}
    (options.out / "report.md").write_text(full_report(records))
    print(f"\n{summary(records)}\n\nEvery reason is in {options.out / 'report.md'}.")
    return int(any(record["outcome"] in (WRONG, CRASHED) for record in records.values()))


if __name__ == "__main__":
    sys.exit(main())

"""Opens each named pickle of release_2 in a process that has not imported lora_fx, and runs it."""

import multiprocessing
import sys

import diffusers.pipelines.flux.pipeline_flux  # noqa: F401  (slow, so the forks share it)
import torch

from tests.helpers.release_2 import FOLDER, opened, output


def check(name):
    assert "lora_fx" not in sys.modules
    value, base = opened(name), name.partition("-")[0]
    if name == "functional":
        key = "small-selection-rows"
        got = output("small", value, opened(key))
    elif name == "exportable-adapter":
        key = "small-adapter-parts"
        got = output("small", value, value.tensors(opened(key)))
    elif "-bound-" in name:
        key, got = name, output(base, value)
    else:
        rows = value.select(["second", "first"]) if "-adapter-" not in name else value
        key, got = name, output(base, opened("functional"), rows)
    expected = torch.load(FOLDER / "expected.pt")[key]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=check, args=(name,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{name} failed")

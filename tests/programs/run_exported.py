"""Runs the programs in a folder on its cases, in a process that cannot import lora_fx."""

import sys
from pathlib import Path

sys.modules["lora_fx"] = sys.modules["transformers"] = None

import onnxruntime  # noqa: E402
import torch  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

folder = Path(sys.argv[1])
program = torch.export.load(folder / "model.pt2").module()
package = torch._inductor.aoti_load_package(str(folder / "aoti.pt2"))
session = onnxruntime.InferenceSession(folder / "model.onnx")


def onnx(tensors, tokens):
    feed = {name: tensor.numpy() for name, tensor in (tensors | {"input_ids": tokens}).items()}
    return {"logits": torch.from_numpy(session.run(None, feed)[0])}


results = {}
for path in sorted(folder.glob("case*.safetensors")):
    tensors = dict(sorted(load_file(path).items()))
    tokens = tensors.pop("input_ids")
    for name, run in {"pt2": program, "aoti": package, "onnx": onnx}.items():
        try:
            results[f"{name} {path.stem}"] = run(tensors, tokens)["logits"].clone()
        except (RuntimeError, onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
            print(name, path.stem, "raised")
save_file(results, folder / "results.safetensors")

"""Exported programs take any adapter of their layout, at any size, and need no lora_fx."""

import subprocess
import sys

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim, ShapesCollection, export

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, randomized
from tests.helpers.paths import PROGRAMS
from tests.helpers.zoo import build

ROWS, LENGTH = Dim("rows", max=64), Dim("length", max=512)
SIZES = [(3, 5), (1, 1), (4, 4), (20, 1), (2, 300)]
# Each kind of first argument, from three adapters and a size, and its choice's dynamic axes.
KINDS = {
    "one adapter": (lambda a, rows, _: a[rows % 3], {}),
    "one id": (lambda a, rows, _: lx.stack(a).select(rows % 4 - 1), {}),
    "rows": (lambda a, rows, _: lx.stack(a).select(torch.randint(-1, 3, (rows,))), {0: ROWS}),
    "tokens": (
        lambda a, *size: lx.stack(a).select(torch.randint(-1, 3, size)),
        {0: ROWS, 1: LENGTH},
    ),
    "mixtures": (
        lambda a, rows, _: lx.stack(a).mix(torch.randint(-1, 3, (rows, 2)), torch.rand(rows, 2)),
        {0: ROWS},
    ),
}


def layer():
    return nn.Sequential(nn.Linear(12, 20)).eval().requires_grad_(False)


def three(model, seed=0, **parts):
    return [randomized(lx.init(model, rank=4, **parts), seed + i).detach() for i in range(3)]


def dynamic(x, choice, axes):
    shapes = ShapesCollection()
    shapes[x] = {0: ROWS, 1: LENGTH}
    for tensor in choice:
        if tensor is not None and axes:
            shapes[tensor] = axes
    return shapes


def with_onnx(module, arguments, shapes):
    names, shapes = [*arguments[0], "x"], shapes.dynamic_shapes(module, arguments)
    made = torch.onnx.export(
        module, arguments, input_names=names, dynamic_shapes=shapes, verbose=False
    )
    session = onnxruntime.InferenceSession(made.model_proto.SerializeToString())

    def run(tensors, x):
        feed = {name: tensor.numpy() for name, tensor in (tensors | {"x": x}).items()}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def with_export(module, arguments, shapes):
    return export(module, arguments, dynamic_shapes=shapes).module()


@pytest.mark.parametrize("exporter", [with_export, with_onnx])
@pytest.mark.parametrize(("kind", "dora"), [*((kind, False) for kind in KINDS), ("rows", True)])
def test_a_program_runs_at_other_sizes_and_refuses_bad_ids(kind, dora, exporter):
    model, (choose, axes) = layer(), KINDS[kind]
    like, x = choose(three(model, dora=dora), 3, 5), torch.randn(3, 5, 12)
    module = lx.exportable(model, like, row_axis=0)
    tensors = module.tensors(like)
    run = exporter(module, (tensors, x), dynamic(x, map(tensors.get, ["ids", "weights"]), axes))
    for size in SIZES:
        value, x = choose(three(model, 7, dora=dora), *size), torch.randn(*size, 12)
        assert_near(run(module.tensors(value), x), lx.functional(model, row_axis=0)(value, x))
    for bad in (3, -2, -3, 2**40) if kind != "one adapter" else ():
        tensors = module.tensors(value)
        tensors["ids"].view(-1)[-1] = bad
        with pytest.raises(Exception, match="outside the bank|out of data bounds"):
            run(tensors, x)


def test_a_runtime_that_drops_assertions_gives_the_base_for_a_bad_id():
    model, x = layer(), torch.randn(3, 5, 12)
    like = lx.stack(three(model)).select([0, 1, 2])
    module = lx.exportable(model, like, row_axis=0)
    program = export(module, (module.tensors(like), x)).module()
    for node in list(program.graph.nodes):
        if "_assert_async" in str(node.target):
            program.graph.erase_node(node)
    program.recompile()
    assert_near(program(module.tensors(like) | {"ids": torch.tensor([3, -2, 99])}, x), model(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", ["one adapter", "rows"])
def test_functional_itself_keeps_dynamic_sizes(kind, strict):
    model, (choose, axes) = layer(), KINDS[kind]
    forward, adapters, x = lx.functional(model, row_axis=0), three(model), torch.randn(3, 5, 12)
    like = choose(adapters, 3, 5)
    shapes = dynamic(x, [getattr(like, "ids", None)], axes)
    run = export(forward, (like, x), dynamic_shapes=shapes, strict=strict).module()
    for size in SIZES:
        value, x = choose(adapters, *size), torch.randn(*size, 12)
        assert_near(run(value, x), forward(value, x))


def test_inputs_may_be_a_tuple_or_keywords():
    model, tokens = build("llama", num_hidden_layers=1), torch.randint(3, 61, (2, 5))
    adapter, mask = three(model)[0], torch.arange(10).view(2, 5) > 1
    module = lx.exportable(model, adapter, use_cache=False)
    expected = {"logits": dense_model(model, adapter)(tokens, mask).logits}
    for inputs in [(tokens, mask), {"attention_mask": mask, "input_ids": tokens}]:
        result = module(module.tensors(adapter), inputs)
        assert type(result) is dict
        torch.testing.assert_close(result, expected)


def test_another_layout_is_refused():
    model = layer()
    adapter = lx.init(model, rank=4)
    module = lx.exportable(model, adapter)
    for other, message in [
        (lx.init(model, rank=5), r"'0.a': expected torch.float32 \(4, 12\), got"),
        (lx.init(model, rank=4, dora=True), "'0.magnitude': expected none"),
        (lx.init(model, rank=4, compute_dtype=torch.float32), "compute_dtype"),
        (lx.stack([adapter]).select(0), "'ids': expected none"),
        (lx.stack([adapter]), "expected an lx.Adapter or bank.select"),
    ]:
        with pytest.raises(lx.LoraError, match=message):
            module.tensors(other)
    with pytest.raises(lx.OptionError, match=r"tensors\(adapter\)"):
        module(adapter, torch.ones(1, 12))


def test_three_kinds_of_file_run_without_lora_fx(tmp_path):
    # With grouped-query attention, torch 2.11 cannot export even the plain model at any length.
    model = build("llama", num_hidden_layers=1, num_key_value_heads=4)
    like = lx.stack(three(model, targets=["v_proj"])).select([0, 1, -1])
    module, tokens = lx.exportable(model, like, use_cache=False), torch.randint(3, 61, (3, 5))
    arguments = module.tensors(like), tokens
    shapes = dynamic(tokens, [arguments[0]["ids"]], {0: ROWS})
    program = export(module, arguments, dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "aoti.pt2"))
    program.example_inputs = None
    torch.export.save(program, tmp_path / "model.pt2")
    torch.onnx.export(
        module,
        arguments,
        tmp_path / "model.onnx",
        input_names=[*arguments[0], "input_ids"],
        dynamic_shapes=shapes.dynamic_shapes(module, arguments),
    )

    adapters, expected = three(model, 7, targets=["v_proj"]), {}
    alone = [*(dense_model(model, adapter) for adapter in adapters), model]
    tensors = module.tensors(lx.stack(adapters).select([0, 0]))
    cases = [([0, 3], 4), ([-2, 1], 4), ([2, -1, 0, 1], 4), ([1], 1), ([2, 0], 40)]
    for number, (ids, length) in enumerate(cases):
        tokens = torch.randint(3, 61, (len(ids), length))
        inputs = {"ids": torch.tensor(ids), "input_ids": tokens}
        save_file(tensors | inputs, tmp_path / f"case{number}.safetensors")
        if number >= 2:  # the first two have an id out of range, and must give no result
            logits = torch.cat([alone[i](t[None]).logits for i, t in zip(ids, tokens, strict=True)])
            expected |= {f"{name} case{number}": logits for name in ("pt2", "aoti", "onnx")}
    command = [sys.executable, PROGRAMS / "run_exported.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("raised") == 6
    results = load_file(tmp_path / "results.safetensors")
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)


def test_a_bank_with_whole_heads_goes_to_onnx():
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3)).eval().requires_grad_(False)
    adapters = [randomized(lx.init(model, "0", rank=2, full="1"), seed) for seed in range(2)]
    bank = lx.stack(adapters)
    module = lx.exportable(model, bank.select([0, 1, -1]), row_axis=0)
    arguments = module.tensors(bank.select([0, 1, -1])), torch.randn(3, 4, 6)
    shapes = dynamic(arguments[1], [arguments[0]["ids"]], {0: ROWS})
    program = torch.onnx.export(
        module,
        arguments,
        input_names=[*arguments[0], "x"],
        dynamic_shapes=shapes.dynamic_shapes(module, arguments),
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    alone = [*(dense_model(model, adapter) for adapter in adapters), model]
    for ids in ([1, 0], [1, -1, 0, 0, 1, 1, 0, -1, 1]):
        x = torch.randn(len(ids), 2, 6)
        given = module.tensors(bank.select(ids)) | {"x": x}
        inputs = {each.name: given[each.name].numpy() for each in session.get_inputs()}
        expected = torch.stack([alone[i](row) for i, row in zip(ids, x, strict=True)])
        assert_near(torch.from_numpy(session.run(None, inputs)[0]), expected)

"""The checks. Each returns if lora_fx agrees with the oracle, and raises if not."""

import contextlib
import re

import torch

import lora_fx as lx
from lora_fx.testing import dense_model

from .build import described
from .inputs import joined, ragged
from .outputs import TOLERANCE, WrongResult, differ, distance, require_near, run
from .subject import shaken

GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
GREEDY |= {"return_dict_in_generate": True, "output_logits": True}
CHOICES = (0, None, 1)  # the adapter of each row
MAX_ROWS = 130
# A call that runs once for each adapter gives None for these, as the manual says.
OF_TOWERS = re.compile(r"output\.(image|video|audio|vision|qformer)_(outputs|hidden_states)")


class NotApplicable(Exception):
    """The plain model cannot do what the check compares."""


@contextlib.contextmanager
def without_us():
    try:
        yield
    except Exception as error:
        raise NotApplicable(described(error)) from error


def _require_effect(expected, base):
    if not differ(expected, base):
        raise NotApplicable("the adapter has too little effect on the dense model's outputs")


def on(s):
    expected = run(s.dense(), **s.batch)
    _require_effect(expected, s.base)
    require_near("functional", run(s.forward, s.adapter(), **s.batch), expected)
    require_near("bind", run(lx.bind(s.model, s.adapter()), **s.batch), expected)


def off(s):
    bound = lx.bind(s.model, s.adapter())
    require_near("functional", run(s.forward, s.adapter(), enabled=False, **s.batch), s.base, 0)
    require_near("bind", run(bound, enabled=False, **s.batch), s.base, 0)
    require_near("the model afterwards", run(s.model, **s.batch), s.base, 0)


def merge(s):
    merged = lx.merge(s.model, s.adapter())
    require_near("merged", run(merged, **s.batch), run(s.dense(), **s.batch))


def gradients(s):
    """An output can hide one layer that is passed over. That layer's own gradient cannot."""
    try:
        _compare_gradients(s)
    except WrongResult as error:
        # In fp32, rounding can move a ReLU's input across zero. A fault stays in float64 too.
        try:
            with without_us():
                twin = s.in_float64()
            _compare_gradients(twin)
        except NotApplicable:  # the plain model does not run in float64
            if _gradients_are_steady(s):
                raise error from None
            raise NotApplicable("rounding alone changes its dense gradients") from None


@torch.enable_grad()
def _slopes(adapter, function, *args, **batch):
    outputs = run(function, *args, **batch)
    torch.default_generator.manual_seed(0)
    values = [y.where(y.abs() < 1e30, 0) for y in outputs.values() if y.requires_grad]
    loss = sum((y * torch.randn(y.shape)).sum() for y in values)
    found = torch.autograd.grad(loss, [f.b for f in adapter.values()], materialize_grads=True)
    return dict(zip(adapter, found, strict=True))


def _require_gradients(got, expected):
    # Where the true gradient is zero, as for a key's bias, what is left is the others' rounding.
    floor = 1e-3 * max(float(slope.nan_to_num().abs().max()) for slope in expected.values())
    require_near("gradient", got, expected, floor=floor + 1e-30)


def _compare_gradients(s):
    adapter = s.adapter()
    with without_us():
        expected = _slopes(adapter, s.dense(), **s.batch)
    _require_gradients(_slopes(adapter, s.forward, adapter, **s.batch), expected)


@torch.enable_grad()
def _gradients_are_steady(s):
    """Whether the oracle agrees with itself when the factors move by about their rounding."""
    adapters = s.adapter(), shaken(s.adapter())
    try:
        _require_gradients(*(_slopes(a, dense_model(s.model, a), **s.batch) for a in adapters))
    except WrongResult:
        return False
    return True


def _prompt(model, inputs):
    if not model.can_generate():
        raise NotApplicable("it does not generate")
    start = {"decoder_start_token_id": 5} if model.config.is_encoder_decoder else {}
    if hasattr(model.generation_config, "max_denoising_steps"):  # each step multiplies rounding
        start["max_denoising_steps"] = 2
    return {k: v for k, v in inputs.items() if k != "decoder_input_ids"} | GREEDY | start


def generate(s):
    prompt = _prompt(s.model, s.batch)
    with without_us():
        expected, base = run(s.dense().generate, **prompt), run(s.model.generate, **prompt)
    _require_effect(expected, base)
    bound = lx.bind(s.model, s.adapter())
    require_near("functional", run(s.forward.generate, s.adapter(), **prompt), expected)
    require_near("bind", run(bound.generate, **prompt), expected)
    require_near("bind, off", run(bound.generate, enabled=False, **prompt), base, 0)


def fullgraph(s):
    def compiled(function, *args):
        torch.compiler.reset()
        return run(torch.compile(function, fullgraph=True, backend="aot_eager"), *args, **s.batch)

    try:
        got = compiled(s.forward, s.adapter())
    except Exception:
        with without_us():
            compiled(s.model)
        raise
    require_near("functional", got, run(s.dense(), **s.batch))


def _selection(s, count):
    bank = lx.stack([s.adapter(0), s.adapter(1)])
    return bank.select([CHOICES[row % len(CHOICES)] for row in range(count)])


def _require_rows_as_alone(s, got, count, call):
    """`call(model, inputs)` runs a plain model. Row i of `got` is from `s.rows[i % 3]`."""
    with without_us():
        together = call(s.model, s.batch)
        plain = [call(s.model, row) for row in s.rows]
        first, last = call(s.dense(0), s.rows[0]), call(s.dense(1), s.rows[2])

    def stacked(results, name, count):
        parts = [results[row % len(results)].get(name) for row in range(count)]
        fits = all(p is not None and p.ndim and p.shape == parts[0].shape for p in parts)
        return torch.cat(parts) if fits else None

    # Some outputs mix the rows in the plain model too, as CLIP's similarities do.
    names = [n for n, y in together.items() if distance(stacked(plain, n, 3), y) <= TOLERANCE]
    names = [n for n in names if not (s.forward.plan.warned_apart and OF_TOWERS.match(n))]
    expected = {name: stacked([first, plain[1], last], name, count) for name in names}
    expected = {name: value for name, value in expected.items() if value is not None}
    if not expected:
        raise NotApplicable("no output of the plain model is that of each row alone")
    for way, outputs in got.items():
        require_near(f"{way}, {count} rows", outputs, expected)
    _require_effect(expected, {name: stacked(plain, name, count) for name in expected})


def _call(model, inputs):
    return run(model, **inputs)


def rows(s):
    selection = _selection(s, len(s.rows))
    got = {"functional": run(s.forward, selection, **s.batch)}
    got["bind"] = run(lx.bind(s.model, selection), **s.batch)
    _require_rows_as_alone(s, got, len(s.rows), _call)


def ordinary_rows(s):
    """With the default targets, as most adapters have. Other layers may have forced a slow way."""
    if not s.ordinary:
        raise NotApplicable("it has no default targets")
    s.layers, s.ordinary = s.ordinary, []  # after a refusal, nothing more is tried
    rows(s)


def towers(s):
    """Rows with two images or clips, none and one, of two sizes where the family allows."""
    with without_us():
        batch = ragged(s.model, s.rows)
    if batch is None:
        raise NotApplicable("it has no placeholders for images or sounds")
    with without_us():
        whole = [run(model, **batch) for model in (s.dense(0), s.model, s.dense(1))]
        name = next(name for name, y in whole[1].items() if y.ndim > 1 and len(y) == len(whole))
    expected = {name: torch.stack([outputs[name][row] for row, outputs in enumerate(whole)])}
    require_near("functional", run(s.forward, _selection(s, len(whole)), **batch), expected)


def generate_rows(s):
    """With two beams for each row, if the plain model can search."""

    def call(model, inputs):
        return run(model.generate, **_prompt(model, inputs) | search)

    prompt, search = _prompt(s.model, s.batch), {"num_beams": 2}
    try:
        call(s.model, s.batch)
    except Exception:
        search = {}
        with without_us():
            call(s.model, s.batch)
    got = {"functional": run(s.forward.generate, _selection(s, len(s.rows)), **prompt | search)}
    _require_rows_as_alone(s, got, len(s.rows), call)


def lookalikes(s):
    """Batches with as many rows as some other axis that comes first in a layer's input.

    Time, positions and learned queries can pass for rows only then. A refusal is no fault here.
    """
    with without_us():
        alone = s.input_shapes(s.rows[0])
    suspects = {}
    for key in s.layers:
        sizes = [{shape[0] for shape in seen.get(key, ()) if shape} for seen in (alone, s.shapes)]
        for size in sizes[0] & sizes[1] & set(range(2, MAX_ROWS)):
            suspects.setdefault(size, []).append(key)
    if not suspects:
        raise NotApplicable("no layer's input starts with an axis that could pass for the rows")
    for count, layers in suspects.items():
        s.layers = layers
        _rows_or_refusal(s, count)


def _rows_or_refusal(s, count):
    batch = joined([s.rows[row % len(s.rows)] for row in range(count)])
    while s.layers:
        try:
            got = {"functional": run(s.forward, _selection(s, count), **batch)}
        except lx.RowError as error:
            if s.leave_out(error) is None:
                return
        else:
            try:
                return _require_rows_as_alone(s, got, count, _call)
            except WrongResult as error:
                raise WrongResult(f"{error}, with adapters on {s.layers[:3]}") from None


CHECKS = [on, off, gradients, generate, fullgraph, merge, lookalikes, rows]
CHECKS += [ordinary_rows, towers, generate_rows]
# What these refuse, the checks after them would refuse too, so it stays left out.
NARROWING = (on, rows)

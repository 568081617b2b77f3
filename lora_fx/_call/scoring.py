"""`log_probs`: one call of a causal model, whose head then runs on a few tokens at a time."""

import inspect
import warnings
from collections.abc import Mapping
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .._errors import LoraWarning, OptionError, UnsupportedError
from .._layers.rules import rule_of
from .._libraries import first
from .._model.libraries import LIBRARIES
from .._model.placements import is_spread
from .._model.splits import find_splits
from .._model.tree import SLOTS, is_under, locate, plain_class, unwrap, walk
from .._routing.choice import is_readable
from .._torch.dynamo import ask_while_tracing, begin_overlay, end_overlay, never_a_graph, overlay
from .._torch.tensors import in_function_transform, is_transformed
from .._value.validate import is_number
from .._view.twins import alike, override
from .call import Call
from .conventions import CONVENTIONS, Args, Kwargs, Method
from .engine import run
from .layer import Layer
from .logits import Head, Logits, Step, after, deferred

IGNORED = -100
_MOST_TOKENS = 1024  # in one chunk
_FEW_TOKENS = 64  # not worth the time that each chunk takes to compile
_SHARE = 8  # a chunk's logits, in fp32, take at most one part in so many of the bytes of all


class _Request(NamedTuple):
    wanted: Tensor  # (rows, tokens): the label that each place predicts, or `IGNORED`
    temperature: float
    head: str | None
    differs: bool  # whether the adapter's part in the head differs by row or by token
    grad: bool
    by_name: bool  # whether the ids are not the first argument, as in BLIP-2


@never_a_graph(callees=False)
def score(call: Call, args: Args, kwargs: Kwargs) -> Tensor:
    """`args` are the ids, the labels and the temperature, and `kwargs` are for the model."""
    request, defaults = _request(call, args, kwargs)
    call.also = (*call.also, *([] if request.head is None else [request.head]))
    found: Tensor = run(call, _scored, (args[0], request.wanted, request), defaults | kwargs)
    return found


@never_a_graph(callees=True)
def _request(call: Call, args: Args, kwargs: Kwargs) -> tuple[_Request, Kwargs]:
    ids, labels, temperature = args
    labels = ids if labels is None else labels
    for name, value in (("input_ids", ids), ("labels", labels)):
        is_tokens = isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32)
        if not is_tokens or value.ndim != 2 or value.shape != ids.shape or not value.numel():
            got = f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else value
            raise OptionError(
                f"{name} must be integers of the shape (rows, tokens), got {got!r:.99}"
            )
    if not is_number(temperature) or temperature <= 0:
        raise OptionError(f"temperature must be a number above 0, got {temperature!r}")
    head, defaults, refusal, by_name = _ask(_about, call.model)
    if refusal is not None:
        raise UnsupportedError(refusal)
    for starts in [convention.sequence_starts(kwargs) for convention in CONVENTIONS]:
        if starts is not None:  # the tokens before those are another sequence's
            labels = labels.masked_fill(starts.to(labels.device), IGNORED)
    by_span = call.route is not None and call.route.extent is not None
    differs = by_span and head is not None and any([is_under(key, head) for key in call.keys])  # noqa: C419
    wanted = F.pad(labels[:, 1:].long(), (0, 1), value=IGNORED)
    request = _Request(wanted, temperature, head, differs, torch.is_grad_enabled(), by_name)
    return request, dict(defaults)


def _ask(question: Method, *about: object) -> Any:
    return ask_while_tracing(question, *about) if is_dynamo_compiling() else question(None, *about)


def _about(
    _: object, model: nn.Module
) -> tuple[str | None, tuple[tuple[str, Any], ...], str | None, bool]:
    """The head's path, the arguments that the model needs, why it has none, and `by_name`.

    Without a library to ask, the head is taken to be the last linear layer. If it is not, the
    model's next step asks for its values. A sharded head has its weight only while the model runs,
    and a split one would cost a collective for each chunk.
    """
    root = unwrap(model)
    known = first(library.output_head(root) for library in LIBRARIES)
    leaves = [(p, m) for p, m in walk(root) if p and all(name == SLOTS for name in m._modules)]
    linear = [p for p, m in leaves if (rule := rule_of(m)) is not None and rule.is_matrix_product]
    head = next((p for p, m in leaves if m is known), linear[-1] if linear else None)
    defaults = first(convention.scoring_arguments(root) for convention in CONVENTIONS) or {}
    refusal = first(convention.scoring_refusal(root) for convention in CONVENTIONS)
    by_name = "input_ids" in list(inspect.signature(plain_class(root).forward).parameters)[2:]
    is_whole = not is_spread(model) and head not in find_splits(root)
    return head if is_whole else None, tuple(defaults.items()), refusal, by_name


@never_a_graph(callees=False)
def _scored(
    model: nn.Module, ids: Tensor, wanted: Tensor, whole: _Request, /, **kwargs: Any
) -> Tensor:
    request = whole._replace(wanted=wanted)  # a call that runs for some rows cuts its arguments
    args, kwargs = ((), {"input_ids": ids, **kwargs}) if request.by_name else ((ids,), kwargs)
    if request.head is None:
        output = model(*args, **kwargs)
    elif not is_dynamo_compiling():
        restore = _defer_on_twin(model, request.head, request)
        output = model(*args, **kwargs)
        restore()  # a checkpoint may run the head again
    else:
        head: Any = locate(model, request.head)
        try:
            begin_overlay()
            overlay(head, ("forward",), (partial(_deferring, head, head.forward, request),))
            output = model(*args, **kwargs)
        finally:
            end_overlay()
    return _of_output(output, request)


@never_a_graph(callees=True)
def _defer_on_twin(model: nn.Module, path: str, request: _Request) -> Method:
    head: Any = locate(model, path)
    kept = alike(head)
    override(head, "forward", partial(_deferring, kept, kept.forward, request))
    return partial(_restore, head, kept.forward)


@never_a_graph(callees=True)
def _restore(head: nn.Module, forward: Method) -> None:
    override(head, "forward", forward)


@never_a_graph(callees=True)
def _deferring(
    module: nn.Module, forward: Method, request: _Request, /, *args: Any, **kwargs: Any
) -> Any:
    x = args[0] if len(args) == 1 and not kwargs else None
    owner = forward.__self__ if request.differs and isinstance(forward, MethodType) else None
    layer = owner if isinstance(owner, Layer) else None
    is_usual = isinstance(x, Tensor) and x.shape[:-1] == request.wanted.shape
    is_usual = is_usual and torch.is_grad_enabled() == request.grad  # not in a reentrant checkpoint
    if is_usual and (layer is not None or not request.differs):
        return deferred(Head(module, forward, layer, args[0]))
    return forward(*args, **kwargs)


@never_a_graph(callees=True)
def _of_output(output: Any, request: _Request) -> Tensor:
    wanted, temperature = request.wanted, request.temperature
    if isinstance(output, (Mapping, tuple, list)) and not hasattr(output, "logits"):
        output = output.get("logits") if isinstance(output, Mapping) else output[0]
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    if isinstance(logits, Logits) and logits.all_values is None:
        found = _in_chunks(logits.head, logits.steps, wanted.to(logits.head.x.device), temperature)
    else:
        logits = logits.whole() if isinstance(logits, Logits) else logits
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != wanted.shape:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UnsupportedError(
                f"log_probs needs logits for each of {tuple(wanted.shape)} rows and tokens, but "
                f"the model gave {got}: take them from its own output"
            )
        _ask(_warn_of_memory)
        found = _picked(logits, wanted, temperature)
    return F.pad(found[:, :-1], (1, 0))


def _warn_of_memory(_: object) -> None:
    warnings.warn(
        "log_probs is exact here, but holds all the logits: the model is sharded, or its code "
        "needs the values of all tokens at once",
        LoraWarning,
        stacklevel=2,
    )


def _in_chunks(head: Head, steps: tuple[Step, ...], wanted: Tensor, temperature: float) -> Tensor:
    """Backward makes each chunk's logits again, so all that is kept is the head's input."""
    labels, total = wanted.flatten(), wanted.numel()
    is_few = is_compiling() and statically_known_true(total <= _FEW_TOKENS)
    count = 2 if is_few else _SHARE * 4 // min(head.x.itemsize, 4)
    while count * _MOST_TOKENS < total:  # by doubling, as each count is a graph
        count *= 2
    if is_transformed():  # shapes cannot depend on the labels, so every token is scored
        places = torch.arange(-(-total // count) * count, device=labels.device)
        chunks = places.clamp(max=total - 1).view(count, -1).unbind()
    else:
        places = (labels != IGNORED).nonzero()[:, 0]
        places = places if len(places) else places.new_zeros(1)  # so that there is a backward
        chunks = places.split(max(total // count, 1))

    def chunk(places: Tensor, x: Tensor) -> Tensor:
        return _picked(after(steps, head.at(places, x))[0], labels[places], temperature)

    # A `torch.func` transform allows no checkpoint.
    again = torch.is_grad_enabled() and (is_compiling() or not in_function_transform())
    each = partial(checkpoint, chunk, use_reentrant=False) if again else chunk
    inputs = head.inputs(torch.cat(chunks)).split([len(places) for places in chunks], 1)
    found = torch.cat([each(places, x) for places, x in zip(chunks, inputs, strict=True)])
    if is_transformed():
        return found[:total].view(wanted.shape)
    return found.new_zeros(total).index_put((places.to(found.device),), found).view(wanted.shape)


def _picked(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    labels, size = labels.to(logits.device), logits.shape[-1]
    counts = labels != IGNORED
    if is_readable(labels) and (bad := labels[counts & ((labels < 0) | (labels >= size))]).numel():
        raise OptionError(f"labels must be {IGNORED} or from 0 to {size - 1}, got {int(bad[0])}")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    all_of_them = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    return (
        all_of_them.gather(-1, labels.where(counts, 0).unsqueeze(-1)).squeeze(-1).where(counts, 0)
    )

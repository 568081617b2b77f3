"""Each image, video or clip goes through its tower once, with the adapter of its own row.

These models put the features of all items, in order, in place of the batch's placeholder tokens.
So the next item belongs to the first placeholder that is still empty, and a run of the tower shows
how many it fills. That needs no knowledge of the tower's patches or windows.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._call.conventions import Split, Splitters, main_input
from ..._errors import LoraError
from ..._libraries import require_names
from ..._model.references import SCALARS
from ..._model.tree import Modules, join
from ..._routing.joining import rebuilt
from ..._routing.spans import RowsLost
from .rows import is_stock

KINDS = ("image", "video", "audio")
_LENGTHS = "_get_feat_extract_output_lengths"
_UNFILLED = "their features do not fill each row's placeholders exactly"


def placeholder(config: object, kind: str) -> int | None:
    return getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None))


def tower_splitters(modules: Modules) -> Splitters:
    found: Splitters = {}
    for path, model in [(path, m) for path, m in modules.items() if is_stock(m)]:
        config: Any = model.config
        for kind in KINDS:
            token, name = placeholder(config, kind), f"get_{kind}_features"
            if token is not None and hasattr(type(model), name):
                found[path, name] = partial(_by_owner, token, None)
            elif token is not None and config.model_type == "qwen2_audio":
                for name in {"audio_tower", "multi_modal_projector"} & model._modules.keys():
                    counts = partial(_clip_lengths, model._modules.get("audio_tower"))
                    found[join(path, name), "forward"] = partial(_by_owner, token, counts)
        names = () if path else inspect.signature(type(model).forward).parameters
        if "grid_thw" in names and "input_ids" not in names:
            found[path, "forward"] = _by_image
    return found


def _by_image(split: Split, /, *args: Any, **kwargs: Any) -> Any:
    """A tower that is used on its own, and joins its images' patches. Each image is a row."""
    items, leaders = _Items(dict(enumerate(args)) | kwargs), split.route.leaders()
    if split.path or split.route.by_token or items.count != len(leaders):
        return split.as_it_is(*args, **kwargs)
    results = []
    for span, rows in itertools.groupby(range(items.count), leaders.__getitem__):
        own = list(rows)
        given = items.between(own[0], own[-1] + 1)
        results.append(split.for_span(span, *map(given.pop, range(len(args))), **given))
    return _concatenated(results, by_item=False)


def _clip_lengths(tower: Any, split: Split, placeholders: int) -> list[int]:
    """Qwen2-Audio has no method for its features. It calls its tower, and then cuts the padding."""
    require_names("transformers", "an adapter for each clip", tower, _LENGTHS)
    mask = split.inputs[1].get("feature_attention_mask")
    if mask is None:
        return []
    frames = mask.sum(-1).repeat_interleave(split.route.beams)
    lengths: list[int] = getattr(tower, _LENGTHS)(frames)[1].tolist()
    return [1] * placeholders if placeholders == len(lengths) else lengths  # or one token for each


def _by_owner(
    token: int,
    count_ahead: Callable[[Split, int], list[int]] | None,
    split: Split,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    owners = _owners(split, token) if split.has_shares() else []
    items = _Items(dict(enumerate(args)) | kwargs)
    runs = [(span, len(list(group))) for span, group in itertools.groupby(owners)]
    if not runs or not (items.count or len(runs) == 1):
        return split.as_it_is(*args, **kwargs)  # a layer that needs the rows will say so
    if len(runs) == 1:
        result = split.for_span(runs[0][0], *args, **kwargs)
        if count_ahead is None and _count_features(result) != len(owners):
            raise _lost(split, _UNFILLED)
        return result
    ahead = None if count_ahead is None else count_ahead(split, len(owners))
    looks: Sequence[object] = items.looks() if ahead is None else range(items.count)
    filled: dict[object, int] = dict(enumerate(ahead or ()))  # by an item of each look
    results, start = [], 0
    for span, empty in runs:
        while empty > 0 and start < items.count:
            stop, planned = start, 0
            while stop < items.count and planned + filled.get(looks[stop], empty + 1) <= empty:
                stop, planned = stop + 1, planned + filled[looks[stop]]
            if items.is_blank(start):
                start += 1
                continue
            stop = max(stop, start + 1)
            given = items.between(start, stop)
            try:
                results.append(split.for_span(span, *map(given.pop, range(len(args))), **given))
            except (RuntimeError, ValueError, IndexError) as error:
                if isinstance(error, (LoraError, torch.OutOfMemoryError)):
                    raise
                raise _lost(split, f"its inputs cannot be cut apart ({error})") from error
            count = _count_features(results[-1]) if ahead is None else planned
            filled.setdefault(looks[start], count)
            empty, start = empty - count, stop
        if empty:
            raise _lost(split, _UNFILLED)
    if not all(map(items.is_blank, range(start, items.count))):
        raise _lost(split, "there are more of them than placeholders")
    return _concatenated(results)


def _lost(split: Split, reason: str) -> RowsLost:
    message = f"cannot tell which row each image or clip of {split.path!r} belongs to: {reason}"
    return RowsLost(message, split.path)


def _owners(split: Split, token: int) -> list[int]:
    """For each placeholder in the batch, a span that makes the same choice."""
    ids, route = main_input(*split.inputs), split.route
    assert route.extent is not None
    if ids is None or ids.ndim != 2 or ids.shape[: route.extent.ndim] != route.extent.shape:
        return []
    spans = torch.tensor(route.leaders()).view(len(ids), -1).expand(ids.shape)
    spans, marks = [t.repeat_interleave(route.beams, 0) for t in (spans, ids.cpu() == token)]
    return spans[marks].tolist()


class _Items:
    """The arguments of a tower. `count` is 0 if it is not certain how they divide into items."""

    def __init__(self, arguments: dict[Any, Any]) -> None:
        self.arguments = arguments
        self.tensors = {k: v for k, v in arguments.items() if isinstance(v, Tensor) and v.ndim}
        count = min(map(len, self.tensors.values()), default=0)
        # Some families join all items' patches, and give each item's frames, height and width.
        grids = [t for t in self.tensors.values() if t.shape == (count, 3)]
        edges = [[0, *grid.prod(-1).cumsum(0).tolist()] for grid in grids]
        self.edges = {ends[-1]: ends for ends in edges} | {count: list(range(count + 1))}
        # A list may have something for each item, as of sizes, and an object may keep state.
        others = [v for k, v in arguments.items() if k != "vision_feature_layer"]
        is_plain = all(isinstance(value, Tensor) or type(value) in SCALARS for value in others)
        fits = all(len(t) in self.edges for t in self.tensors.values())
        self.count = count if is_plain and fits else 0

    def between(self, start: int, stop: int) -> dict[Any, Any]:
        edges = {name: self.edges[len(t)] for name, t in self.tensors.items()}
        cut = {name: self.tensors[name][at[start] : at[stop]] for name, at in edges.items()}
        return self.arguments | cut

    def looks(self) -> list[object]:
        """For each item, all that the number of its features may depend on."""

        def look(t: Tensor) -> object:
            if t.is_floating_point():  # with five axes, some of its tiles may be blank padding
                return t.shape, _digest(t.flatten(2).any(-1)) if t.ndim == 5 else None
            return _digest(t)

        items = [self.between(item, item + 1) for item in range(self.count)]
        return [tuple(look(item[name]) for name in self.tensors) for item in items]

    def is_blank(self, item: int) -> bool:
        """A family that gives each row its own tiles fills up a row that has none with zeros."""
        tiled = [t for t in self.tensors.values() if t.ndim == 5 and len(t) == self.count]
        return bool(tiled) and not tiled[0][item].any()


def _digest(t: Tensor) -> bytes:
    return t.cpu().numpy().tobytes()


def _count_features(result: Any) -> int:
    found = getattr(result, "pooler_output", result)
    parts = found if isinstance(found, (list, tuple)) else [found]
    return sum(part.shape[:-1].numel() for part in parts if isinstance(part, Tensor))


def _concatenated(values: Sequence[Any], by_item: bool = True) -> Any:
    """The features come as a tensor or as a list by item. Other outputs are lists by layer."""
    first = values[0]
    if isinstance(first, Tensor):
        if len({value.shape[1:] for value in values}) == 1:
            return torch.cat(list(values))
        return torch.cat([v.flatten(0, -2) for v in values]) if by_item else None
    if isinstance(first, dict):
        return rebuilt(first, {k: _output([value[k] for value in values], k) for k in first})
    if isinstance(first, (list, tuple)) and by_item:
        return rebuilt(first, itertools.chain(*values))
    if isinstance(first, (list, tuple)):
        return rebuilt(first, [_concatenated(own, False) for own in zip(*values, strict=True)])
    return first


def _output(values: Sequence[Any], name: str) -> Any:
    if name == "deepstack_features":  # for each of some layers, features as in `pooler_output`
        return [_concatenated(own) for own in zip(*values, strict=True)]
    return _concatenated(values, by_item=name == "pooler_output")

"""What is known about an adapter beyond its layout. No graph depends on any of it."""

import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._errors import LoraWarning
from .._torch.tensors import is_transformed
from .entries import Entry, Factors


class Site(NamedTuple):
    """Where an entry sits in its model: what a file needs to know and the tensors don't say."""

    kind: str  # a rule's name, "attention_out", "parameter" or "tensor"
    kernel: tuple[int, ...] = ()  # of a convolution
    order: int = 0  # of a parameter among its module's


@dataclass(frozen=True, eq=False)
class Origin:
    """Rides in the pytree context, where all origins are equal, so it survives `tree_map`."""

    base: str | None = None
    task: str | None = None
    sites: Mapping[str, Site] = field(default_factory=dict)
    full: tuple[str, ...] = ()  # the modules that are trained whole
    lookalikes: tuple[str, ...] = ()  # other modules whose path ends in an adapted one
    heads: tuple[str, ...] = ()  # the model's task heads
    compression_error: Mapping[str, float] = field(default_factory=dict)
    base_class: tuple[str, str] | None = None  # the module that defines it, and its name
    family: str | None = None  # the model's type, as its library names it
    custom: tuple[str, ...] = ()  # the adapted layers of a kind that lx.register added
    shared: tuple[str, ...] = ()  # the adapted layers that the model holds in two places
    unsaved: tuple[str, ...] = ()  # what the base's files lack, and the adapter does too
    refusal: str = ""  # why that cannot be known, which a save raises
    undoes_start: bool = False  # whether half of each rank undoes PiSSA's or OLoRA's start

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0


def joined(origins: list[Origin]) -> Origin:
    """The origin of an adapter that is made from several."""
    return Origin(
        base=next((o.base for o in origins if o.base), None),
        task=next((o.task for o in origins if o.task), None),
        sites={path: site for o in origins for path, site in o.sites.items()},
        full=tuple(sorted({path for o in origins for path in o.full})),
        heads=next((o.heads for o in origins if o.heads), ()),
        lookalikes=tuple(sorted({path for o in origins for path in o.lookalikes})),
        base_class=next((o.base_class for o in origins if o.base_class), None),
        family=next((o.family for o in origins if o.family), None),
        custom=tuple(sorted({path for o in origins for path in o.custom})),
        shared=tuple(sorted({path for o in origins for path in o.shared})),
        unsaved=tuple(p for p in origins[0].unsaved if all(p in o.unsaved for o in origins)),
        refusal=max(o.refusal for o in origins),
        undoes_start=any(o.undoes_start for o in origins),
    )


_ORIGINS: MutableMapping[Tensor, Origin] = WeakTensorKeyDictionary()  # by an entry's scale


def remember(entries: Iterable[Entry], origin: Origin) -> None:
    """An entry is a plain tuple, so what is known of its base is kept beside it."""
    if not is_transformed() and (origin.base or origin.base_class):
        _ORIGINS.update({e.scale: origin for e in entries if isinstance(e, Factors)})


def inherited(entries: Iterable[Entry]) -> Origin:
    """Which base these entries are for, if they came from adapters that knew."""
    for entry in () if is_transformed() else entries:
        scale = getattr(entry, "scale", None)
        if isinstance(scale, Tensor) and (o := _ORIGINS.get(scale)) is not None:
            return Origin(o.base, o.task, heads=o.heads, base_class=o.base_class, family=o.family)
    return Origin()


def warn_when_trained(tensors: Iterable[Tensor], origin: Origin) -> None:
    """The warning waits for a gradient, as such an adapter is right for all else."""
    if not is_transformed() and origin.undoes_start:
        for leaf in [t for t in tensors if t.requires_grad and t.is_leaf][-1:]:
            leaf.register_post_accumulate_grad_hook(_warn_of_both_halves)


def _warn_of_both_halves(_: Tensor) -> None:
    warnings.warn(
        "this adapter was loaded from PiSSA or OLoRA, at twice the rank. Its second half, which "
        "undoes their change to the base, is frozen in PEFT but trains here. To keep it fixed, "
        "train a new adapter on lx.merge(model, adapter)",
        LoraWarning,
        stacklevel=1,
    )

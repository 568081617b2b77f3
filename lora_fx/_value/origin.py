"""What is known about an adapter beyond its layout. No graph depends on any of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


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
    )

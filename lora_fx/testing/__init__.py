"""A test kit: the checks of lora_fx's laws, a guard on compiles, and Hypothesis strategies.

Only `lora_fx.testing.strategies` needs Hypothesis, which the `testing` extra installs.
"""

from .._libraries import load_integrations
from ._dense import dense_model, randomized
from ._graphs import GraphCount, max_graphs
from ._laws import (
    Case,
    assert_near,
    check_compiled,
    check_dense,
    check_laws,
    check_never_skipped,
    check_one_graph,
    check_packed,
    check_pure,
    check_rows,
    check_scale_untrained,
)

load_integrations()

__all__ = [
    "Case",
    "GraphCount",
    "assert_near",
    "check_compiled",
    "check_dense",
    "check_laws",
    "check_never_skipped",
    "check_one_graph",
    "check_packed",
    "check_pure",
    "check_rows",
    "check_scale_untrained",
    "dense_model",
    "max_graphs",
    "randomized",
]

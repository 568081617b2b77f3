"""`transformers.pipeline` on a bound model that has a choice for each row.

A pipeline cuts its inputs into batches, and may cut one input into several rows. It tells the model
nothing of that, so this is the one place where lora_fx wraps a method of the library's own classes.
That happens only once a selection is bound, and pipelines on any other model run as before.
"""

import functools
import sys
from collections.abc import Iterable
from copy import copy
from typing import Any

from ..._bind.bound import Bound
from ..._bind.bound_call import BoundCall
from ..._call.apart import each_with_its_choice, run_for_span
from ..._call.conventions import Method
from ..._libraries import require_names
from ..._model.tree import unwrap


def follow_pipelines() -> None:
    if (module := sys.modules.get("transformers.pipelines.base")) is not None:
        _wrap(module)


@functools.cache
def _wrap(module: Any) -> None:
    for cls in (module.Pipeline, module.ChunkPipeline):
        require_names(
            "transformers", "a pipeline with an adapter for each row", cls, "get_iterator"
        )
        cls.get_iterator = _by_input(cls.get_iterator)


def _by_input(iterate: Method) -> Method:
    @functools.wraps(iterate)
    def get_iterator(self: Any, inputs: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        model: Any = unwrap(self.model)
        is_bound = isinstance(model, Bound) and not model._lora_fx_in_view
        if not is_bound or not model._lora_fx_binding.differs_by_row:
            return iterate(self, inputs, *args, **kwargs)
        call = BoundCall(
            model, model._lora_fx_binding, "", model._lora_fx_below, True, ((), {}), False
        )
        assert call.route is not None

        def on_twin(twin: Any, own: list[Any]) -> list[Any]:
            pipeline = copy(self)
            pipeline.model = twin
            return list(iterate(pipeline, own, *args, **kwargs))

        for_span = functools.partial(run_for_span, call, call.route, on_twin)
        return iter(each_with_its_choice(call.route, list(inputs), for_span))

    return get_iterator

"""`transformers.pipeline` on a bound model that has a choice for each row.

A pipeline cuts its inputs into batches, and may cut one input into several rows. It tells the model
nothing of that, so this is the one place where lora_fx wraps a method of the library's own classes.
That happens only for a bound selection or `AdapterDict`, and other models' pipelines run as before.
"""

import functools
import inspect
import sys
from copy import copy
from typing import Any

from ..._bind.bound import Bound
from ..._bind.bound_call import BoundCall
from ..._bind.tenant_call import TenantCall
from ..._call.apart import each_with_its_choice, run_for_span
from ..._call.conventions import Method
from ..._libraries import require_names
from ..._model.tree import unwrap


def follow_pipelines(model: object) -> None:
    if _has_many(model) and (module := sys.modules.get("transformers.pipelines.base")) is not None:
        _wrap(module)


def _has_many(model: object) -> bool:
    if not isinstance(model, Bound) or model._lora_fx_in_view:
        return False
    return model._lora_fx_binding.selection is not None or model._lora_fx_binding.home is not None


@functools.cache
def _wrap(module: Any) -> None:
    for cls in (module.Pipeline, module.ChunkPipeline):
        require_names("transformers", "an adapter for each input", cls, "get_iterator")
        cls.get_iterator = _by_input(cls.get_iterator)


def _by_input(iterate: Method) -> Method:
    @functools.wraps(iterate)
    def get_iterator(self: Any, *args: Any, **kwargs: Any) -> Any:
        model: Any = unwrap(self.model)
        if not _has_many(model):
            return iterate(self, *args, **kwargs)
        given = inspect.signature(iterate).bind(self, *args, **kwargs).arguments
        binding, options = model._lora_fx_binding, dict(given["forward_params"])
        kind = BoundCall if binding.home is None else TenantCall  # which takes `adapter` out
        enabled = options.pop("enabled", True)
        call = kind(model, binding, "", model._lora_fx_below, enabled, ((), options), False)
        if call.route is None or call.route.extent is None:
            return iterate(self, *args, **kwargs)

        def on_twin(twin: Any, own: list[Any]) -> list[Any]:
            pipeline = copy(self)
            pipeline.model = twin
            changed = {"self": pipeline, "inputs": own, "forward_params": options}
            return list(iterate(**given | changed))

        for_span = functools.partial(run_for_span, call, call.route, on_twin)
        return iter(each_with_its_choice(call.route, list(given["inputs"]), for_span))

    return get_iterator

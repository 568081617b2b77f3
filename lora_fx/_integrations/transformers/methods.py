"""transformers' methods that would miss the adapter: each works or says what does."""

from collections.abc import Callable
from typing import Any, NoReturn

from ..mixins import Mixin, refusing
from ..peft import WAYS_OUT
from .resize import resize

_NAME = "default"  # what PEFT calls a model's only adapter


def _refusal(name: str, way_out: str = "") -> Callable[..., NoReturn]:
    return refusing(f"{name}() would miss a bound model's adapter: {way_out or WAYS_OUT[name]}")


class PeftMethods(Mixin):
    """transformers' own look for PEFT's layers. They would find none, and silently do nothing."""

    disable_adapters = _refusal("disable_adapters")
    add_adapter = _refusal("add_adapter")
    load_adapter = _refusal("load_adapter")
    delete_adapter = _refusal("delete_adapter")
    enable_peft_hotswap = _refusal("enable_peft_hotswap")
    get_adapter_state_dict = _refusal("get_adapter_state_dict")

    def enable_adapters(self) -> None:
        """The adapter is on in every call that does not pass `enabled=False`."""

    def active_adapters(self) -> list[str]:
        """None of an `AdapterDict` is active until a call names it."""
        return [_NAME] if self._lora_fx_below and self._lora_fx_binding.home is None else []

    def set_adapter(self, adapter_name: list[str] | str) -> None:
        names = [adapter_name] if isinstance(adapter_name, str) else list(adapter_name)
        if names != self.active_adapters():
            _refusal("set_adapter")()


class RootMethods(PeftMethods):
    def resize_token_embeddings(self: Any, *args: object, **kwargs: object) -> Any:
        """As usual, and the new tokens' rows become a trained part of the adapter."""
        resize(self, lambda plain: plain.resize_token_embeddings(*args, **kwargs))
        return self.get_input_embeddings()


class InnerMethods(PeftMethods):
    """For a transformers model that is only a part of what was bound."""

    save_pretrained = _refusal(
        "save_pretrained", "save the whole bound model, or this part of lx.merge(bound)"
    )
    resize_token_embeddings = _refusal(
        "resize_token_embeddings", "resize the whole bound model, or the base before lx.init"
    )

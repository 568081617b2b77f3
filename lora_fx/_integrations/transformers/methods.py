"""transformers' methods that would miss the adapter: each works or says what does."""

from collections.abc import Callable
from typing import Any, NoReturn

from ..._errors import UnsupportedError
from ..mixins import Mixin, refusing
from .resize import resize

_NAME = "default"  # what PEFT calls a model's only adapter


def _refusal(name: str, way_out: str) -> Callable[..., NoReturn]:
    return refusing(f"{name}() would miss a bound model's adapter: {way_out}")


class PeftMethods(Mixin):
    """transformers' own look for PEFT's layers. They would find none, and silently do nothing."""

    disable_adapters = _refusal("disable_adapters", "pass enabled=False to the call")
    add_adapter = _refusal("add_adapter", "call lx.bind(base, lx.init(base))")
    load_adapter = _refusal("load_adapter", "call lx.bind(base, lx.load(name, base))")
    delete_adapter = _refusal("delete_adapter", "use the base, which lx.bind did not change")
    enable_peft_hotswap = _refusal("enable_peft_hotswap", "bind a selection, and use bank.set_")
    get_adapter_state_dict = _refusal("get_adapter_state_dict", "use bound.adapter, or lx.save")

    def enable_adapters(self) -> None:
        """The adapter is on in every call that does not pass `enabled=False`."""

    def active_adapters(self) -> list[str]:
        return [_NAME] if self._lora_fx_below else []

    def set_adapter(self, adapter_name: list[str] | str) -> None:
        names = [adapter_name] if isinstance(adapter_name, str) else list(adapter_name)
        if names != self.active_adapters():
            raise UnsupportedError(
                f"a bound model has one adapter, {_NAME!r}, got {adapter_name!r}: bind the other "
                "one with lx.bind, or several with lx.stack(adapters).select(ids)"
            )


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

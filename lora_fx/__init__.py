"""Compile-safe functional LoRA: an adapter is a value, and the model is a function of it."""

from typing import TYPE_CHECKING

from . import _released  # noqa: F401

__version__ = "0.2.0"

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:
    # Importing torch takes seconds, so it waits for the first name: `lora-fx --help` needs none.
    def __getattr__(name):
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module 'lora_fx' has no attribute {name!r}")
        from importlib import import_module

        api = import_module("._api", __name__)
        globals().update({key: getattr(api, key) for key in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module 'lora_fx' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), "__version__"]

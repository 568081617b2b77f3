"""`Quantizer`: what lora_fx asks of a library that packs weights into few bits."""

from typing import Any

from torch import Tensor, nn


class Quantizer:
    """An integration overrides what applies to it. Dynamo traces the methods that take a weight."""

    # The attributes of a packed Parameter that its layer edits in place. A copy gets its own.
    mutable_attributes: tuple[str, ...] = ()

    def is_packed(self, weight: Tensor) -> bool:
        return False

    def unpacked(self, module: nn.Module, weight: Tensor) -> Tensor | None:
        """The floating-point values of a weight of this module, if this library packed it."""
        return None

    def unpacked_shape(self, parametrizations: Any) -> tuple[int, ...] | None:
        """The shape of the parameter that this list of parametrizations unpacks, if it does."""
        return None

    def saves_unpacked(self, weight: Tensor) -> bool:
        """Whether `F.linear` on this weight would keep an unpacked copy of it for backward."""
        return False

    def lacks_backward(self, weight: Tensor) -> bool:
        """Whether this weight is now in a form for inference, whose product has no backward."""
        return False

    def may_drop_backward(self, layer: nn.Module) -> bool:
        """Whether this layer may put its weight in such a form."""
        return False

    def keep_backward(self, layer: nn.Module) -> None:
        """Stop the layer from ever doing so."""

    def is_quantized_class(self, cls: type) -> bool:
        """Whether layers of this class are quantized, though no tensor of theirs may show it."""
        return False

    def plain_class(self, layer: nn.Module) -> type[nn.Module] | None:
        """The class that computes what this layer does, once its weights are unpacked."""
        return None

    def forget(self, module: nn.Module) -> None:
        """Remove from a module of a dequantized model whatever says that it is quantized."""


QUANTIZERS: list[Quantizer] = []  # filled by _integrations/__init__.py

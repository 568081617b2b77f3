"""The model card that transformers' `Trainer` writes beside an adapter."""

from pathlib import Path

from ..hub import CARD


def mark_as_adapter(folder: Path) -> None:
    """Have the card in `folder` say again that it is for an adapter in PEFT's format."""
    from huggingface_hub import ModelCard

    card = ModelCard.load(folder / CARD)
    card.data["library_name"] = "peft"
    card.data["tags"] = sorted({*(card.data.get("tags") or ()), "lora"})
    card.save(folder / CARD)

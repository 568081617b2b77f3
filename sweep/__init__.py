"""Checks lora_fx on a tiny model of every architecture in transformers: `python -m sweep`."""

"""The `lora-fx` command."""

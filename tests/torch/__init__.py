"""What lora_fx assumes of torch, and of a GPU."""

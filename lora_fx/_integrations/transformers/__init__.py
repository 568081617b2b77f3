"""What lora_fx knows of transformers."""

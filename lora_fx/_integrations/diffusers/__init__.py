"""What lora_fx knows of diffusers."""

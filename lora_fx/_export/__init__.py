"""Programs that take an adapter as an input, and run without lora_fx."""

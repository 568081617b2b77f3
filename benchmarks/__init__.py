"""lora_fx beside PEFT and Opacus. Run `python -m benchmarks --help`."""

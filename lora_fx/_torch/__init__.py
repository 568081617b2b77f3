"""Every private torch API that lora_fx uses. The tests in tests/torch/ pin each one."""

"""Every private torch API that lora_fx uses. tests/test_torch_internals.py pins each one."""

"""accelerate: its device hooks, and how it loads and checkpoints a model under FSDP."""

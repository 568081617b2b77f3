"""Real processes under DDP, FSDP and FSDP2."""

"""Stacks, banks, pools and arithmetic on adapters."""

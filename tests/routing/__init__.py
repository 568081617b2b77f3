"""Which token takes which adapter."""

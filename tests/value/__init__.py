"""The adapter and the selection as values."""

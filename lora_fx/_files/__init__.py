"""Adapter files, in and out. Knows nothing of compiling."""

"""The adapter as a value: what it holds and how it flattens. Knows nothing of models."""

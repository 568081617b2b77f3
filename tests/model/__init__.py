"""Making an adapter for a model, and merging one into it."""

"""Making an adapter for a model, and running the model with it."""

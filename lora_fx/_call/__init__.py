"""One call of a model with an adapter: the engine under `functional` and `bind`."""

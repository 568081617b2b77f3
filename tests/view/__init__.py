"""How a model reaches its layers and keeps its state in a call."""

"""`--offline`: the rows for a GPU that is at hand for minutes, on models that need no download."""

# The most valuable come first, because the deadline takes the last. Each is a function in cases.py.
NAMES = ["decode", "mixed", "experts", "train", "packed", "train_experts"]
MODELS = "Random models shaped like Llama-3-8B, and like 4 layers of Qwen3-30B-A3B"
DEADLINE = 450  # seconds, which leaves half a minute of the eight to start and to end

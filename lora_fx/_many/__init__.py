"""Several adapters at once: algebra and banks."""

"""Per-example gradients and private training."""

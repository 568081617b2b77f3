"""Optimizer groups, per-example gradients and private training."""

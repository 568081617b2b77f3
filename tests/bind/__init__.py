"""Bound models."""

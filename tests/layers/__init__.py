"""The formula for one layer."""

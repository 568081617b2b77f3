"""diffusers' pipelines."""

"""`lx.check`: the laws, tried on a user's own model and input."""

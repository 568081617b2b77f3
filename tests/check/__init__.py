"""`lx.check`."""

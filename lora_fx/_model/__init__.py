"""Reading a model: its tree, its targets and what fits it. `init` and `merge` are here."""

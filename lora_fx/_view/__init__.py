"""The twin of a model that an eager call runs, and the checks for a way round it."""

"""Which slot of a bank each token takes, and the product that gives each token its own update."""

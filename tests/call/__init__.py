"""One call of a functional model, eager, compiled or exported."""

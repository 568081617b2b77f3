"""The maths of one adapted layer. Knows nothing of module trees, compiling or files."""

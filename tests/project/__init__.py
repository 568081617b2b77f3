"""The manual, the examples, the packaging, the benchmarks and the sweep."""

"""Each outside library, tested inside that library."""

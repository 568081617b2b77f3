"""transformers' generation, batching engine and Trainer."""

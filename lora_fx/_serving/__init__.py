"""`lora-fx serve`: OpenAI's HTTP API over a pool and the batching engine."""

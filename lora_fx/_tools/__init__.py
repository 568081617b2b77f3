"""What is built on adapters: banks, algebra, merging, distribution, privacy and checks."""

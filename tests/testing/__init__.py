"""The laws, through the test kit."""

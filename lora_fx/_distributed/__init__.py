"""An adapter spread over a device mesh."""

"""What to do about the facts. No I/O, and no change of state."""

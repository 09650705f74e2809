"""What is remembered, what is observed, and the two read together."""

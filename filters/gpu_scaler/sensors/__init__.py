"""Readings of GPU memory. An unknown reading is None, never zero."""

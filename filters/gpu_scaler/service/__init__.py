"""Does the I/O for a request, whichever way it came in."""

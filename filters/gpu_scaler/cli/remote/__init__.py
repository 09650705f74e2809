"""Models that have not been downloaded."""

"""Image generators, as far as their memory goes."""

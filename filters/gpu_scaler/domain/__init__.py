"""The values that all other folders speak in. No I/O."""

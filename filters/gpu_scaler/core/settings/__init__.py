"""The valves, and values as people type them."""

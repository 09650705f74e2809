"""How a request shall run: list the plans, strike some out, price the rest in seconds, and take the cheapest."""

"""Whose turn it is. The planner then says how that request shall run."""

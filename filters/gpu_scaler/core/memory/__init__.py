"""The cards, the models, and what a model takes of a card."""

"""Programs on the card that can be asked whether they are working, and to let go."""

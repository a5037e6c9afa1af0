"""How unlike the training samples a new one is."""

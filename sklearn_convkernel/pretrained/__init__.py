"""Features from a network that someone else has trained."""

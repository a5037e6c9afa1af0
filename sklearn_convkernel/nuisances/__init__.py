"""Changes of an image that should not change a prediction, and the penalty on them."""

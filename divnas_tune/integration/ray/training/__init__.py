"""The built-in training as a Ray Tune trainable."""

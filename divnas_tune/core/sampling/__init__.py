"""Generates candidates and chooses the next cells to train or promote."""

"""Connects the search to Ray Tune and to Optuna."""

"""Exports models and measures their latency."""

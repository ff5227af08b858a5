"""The Ray Tune searcher and scheduler."""

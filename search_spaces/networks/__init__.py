"""The layers, costs and torch modules of the built-in networks."""

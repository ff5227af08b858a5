"""Features of cells and distances between them."""

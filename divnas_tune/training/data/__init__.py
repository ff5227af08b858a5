"""Reading, splitting and batching of image data sets."""

"""The versioned file format of a search."""

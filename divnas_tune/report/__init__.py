"""The self-contained HTML report of a search. Only `page`, `figures` and `cell_drawing` import matplotlib."""

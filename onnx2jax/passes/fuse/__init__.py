"""Making Dense and Conv nodes, and merging their neighbours into them."""

"""From a path, bytes or a proto to a graph and its constants."""

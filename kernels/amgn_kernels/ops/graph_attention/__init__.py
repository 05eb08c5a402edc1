"""Multi-head attention over a list of edges."""

"""Entity mentions and the graph over them."""

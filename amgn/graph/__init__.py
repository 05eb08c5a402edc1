"""The graph over a question's nodes."""

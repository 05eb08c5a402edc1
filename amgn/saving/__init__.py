"""A saved model: its settings, its folder and where to find it."""

"""Showing an explanation, as a page or in a terminal."""

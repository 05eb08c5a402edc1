"""Layers that any reader can use."""

"""A model's scores, with bootstrap intervals."""

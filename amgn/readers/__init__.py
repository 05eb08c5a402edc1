"""Readers: a batch in, logits out."""

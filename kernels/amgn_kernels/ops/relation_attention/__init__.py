"""Multi-head attention over a relation bitmask."""

"""Speed and memory of the ops and of the fused layers."""

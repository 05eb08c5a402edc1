"""What every op needs from torch: operators, casts, fallbacks, and its private calls."""

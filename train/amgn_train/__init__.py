"""Training for amgn: on one device, or on many under DeepSpeed ZeRO."""

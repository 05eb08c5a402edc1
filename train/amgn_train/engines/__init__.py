"""What runs a training step: one device, or DeepSpeed ZeRO."""

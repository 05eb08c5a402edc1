"""Training for amgn: on one device, or on many under DeepSpeed ZeRO."""

from amgn_train.api import train

__all__ = ["train"]

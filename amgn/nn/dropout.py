"""Dropout that is quick on a CPU, where torch draws one number at a time."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16
_FEWEST = 2**16  # Below so many elements, torch's own is as quick.


class Dropout(nn.Dropout):
    """On a CPU, a large mask takes 16 bits an element from a generator that torch's seeds."""

    def forward(self, inputs: Tensor) -> Tensor:
        """The same shape. Each element is zero with probability `p`, and the rest keep the mean."""
        count = inputs.numel()
        if not (self.training and self.p and inputs.is_cpu and count >= _FEWEST):
            return super().forward(inputs)
        dropped = min(round(self.p * _LEVELS), _LEVELS - 1)
        draws = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4))
        kept = torch.from_numpy(draws.view(np.uint16)[:count] >= dropped).view(torch.uint8).view(inputs.shape)
        return (inputs * kept.to(inputs.dtype)).mul_(_LEVELS / (_LEVELS - dropped))

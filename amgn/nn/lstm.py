"""A bidirectional LSTM over padded sequences, as one call that a CUDA graph can replay."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amgn.nn.dropout import Dropout

# The weights are joined anew for each call, so cuDNN's advice to flatten them once does not apply.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def _both_ways(inputs: Tensor, weights: Tensor) -> Tensor:
    """(B, L, I) and each direction's input and state weights, (2, 4 D, I + D) -> (B, L, 2 D)."""
    dim = weights.shape[1] // 4
    zeros = inputs.new_zeros(2, len(inputs), dim)
    matrices = [part.contiguous() for way in weights for part in way.split([inputs.shape[-1], dim], 1)]
    options: dict[str, Any] = {"has_biases": False, "num_layers": 1, "dropout": 0.0, "batch_first": True}
    train = torch.is_grad_enabled()
    return torch.lstm(inputs, (zeros, zeros), matrices, train=train, bidirectional=True, **options)[0]


class CudaGraphs:
    """Replays one layer's passes. cuDNN would launch two kernels for each token, direction and pass.

    The weights are copied in like the inputs, so ZeRO may move them. The graphs of all shapes share their
    memory, which is safe because each forward pass is followed by its own backward pass.
    """

    def __init__(self) -> None:
        self._graphs: dict[torch.Size, Any] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, inputs: Tensor, weights: Tensor) -> Tensor:
        if inputs.shape not in self._graphs:
            samples = tuple(tensor.detach().clone().requires_grad_() for tensor in (inputs, weights))
            self._graphs[inputs.shape] = torch.cuda.make_graphed_callables(
                _both_ways, samples, pool=self._pool
            )
        return self._graphs[inputs.shape](inputs, weights)


class BiLSTM(nn.Module):
    """Padding never reaches a real token, and no lengths are read from the device.

    The biases enter as the weights of one more input, which is 1 on real tokens. On padding every input
    is 0, so the backward direction keeps a state of exactly 0 until it meets the last real token.
    """

    def __init__(self, inputs: int, dim: int, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        # These two hold the weights, under the names that saved models give them.
        self.ahead = nn.LSTM(inputs, dim, batch_first=True)
        self.behind = nn.LSTM(inputs, dim, batch_first=True)
        self.graphs: Callable[[Tensor, Tensor], Tensor] | None = None  # For training on a GPU.

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """(B, L, inputs) and (B, L), true on a prefix -> (B, L, 2 dim)."""
        # Under autocast, cuDNN would use fp16 even for bf16, with no loss scaling to protect gradients.
        exact = torch.promote_types(states.dtype, torch.float32)
        with torch.autocast(states.device.type, enabled=False):
            real = mask[..., None]
            inputs = torch.cat([torch.where(real, self.dropout(states), 0).to(exact), real.to(exact)], -1)
            weights = torch.stack([_joined(way, exact) for way in (self.ahead, self.behind)])
            run = self.graphs if self.graphs and self.training and inputs.requires_grad else _both_ways
            return run(inputs, weights).to(states.dtype)


def _joined(lstm: Any, dtype: torch.dtype) -> Tensor:
    bias = lstm.bias_ih_l0.to(dtype) + lstm.bias_hh_l0.to(dtype)
    return torch.cat([lstm.weight_ih_l0.to(dtype), bias[:, None], lstm.weight_hh_l0.to(dtype)], 1)


def span_ends(states: Tensor, spans: Tensor) -> Tensor:
    """A BiLSTM's (B, L, 2 D) and (B, S, 2) ranges -> (B, S, 2 D): each direction where it leaves a span."""
    ahead, behind = states.chunk(2, -1)
    first, last = spans[..., :1], (spans[..., 1:] - 1).clamp(min=0)
    return torch.cat([ahead.take_along_dim(last, 1), behind.take_along_dim(first, 1)], -1)

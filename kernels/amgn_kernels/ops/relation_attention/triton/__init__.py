"""The host side of relation_attention."""

from typing import Any

from torch import Tensor

from amgn_kernels.backends.triton.launch import columns_for, launch, precision
from amgn_kernels.backends.triton.tiles import tile_for
from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.ops.relation_attention.buffers import new_attention_grads, new_attention_output, row_strides
from amgn_kernels.ops.relation_attention.triton import kernels
from amgn_kernels.runtime.arguments import unit_stride


def _rows(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    # Offsets within one head are 32-bit.
    if tensor.stride(-2) * tensor.shape[-2] >= 2**31:
        tensor = tensor.contiguous()
    tensor = unit_stride(tensor)
    return tensor, row_strides(tensor)


class _Pass:
    """One forward or backward pass. It starts by finding each softmax's shift and normalising factor."""

    def __init__(
        self,
        receiver: Tensor,
        sender: Tensor,
        values: Tensor,
        edges: Tensor,
        seed: Tensor | None,
        options: Options,
    ) -> None:
        graphs, heads, relations, count = receiver.shape
        self._scores = receiver.contiguous(), sender.contiguous()
        self._values, self._options = values, options
        self._tile = tile_for("attention", values, graphs, count)
        self._programs = graphs * heads * -(-count // self._tile.rows)
        self._depth = min(self._tile.depth, columns_for(values.shape[-1]))
        statistics = receiver.new_empty(graphs, heads, 3, count)
        self._common = (
            edges.contiguous(),
            statistics,
            count,
            heads,
            relations,
            options.packed_relations,
            options.slope,
        )
        self._dropout = seed, options.drop_threshold, options.keep_scale
        self._shape = {"BLOCK_N": columns_for(count), "BLOCK_M": self._tile.rows}
        self._launch(kernels.softmax_statistics, 1, options.by_sender)

    def _launch(self, kernel: Any, chunks: int, sends: bool, *args: Any, **constants: Any) -> None:
        scores = self._scores[::-1] if sends else self._scores
        grid = self._programs, chunks
        launch(
            kernel, grid, self._tile, *scores, *self._common, *args, SENDS=sends, **self._shape, **constants
        )

    def _run(self, kernel: Any, chunks: int, sends: bool, *args: Any) -> None:
        self._launch(
            kernel,
            chunks,
            sends,
            *self._dropout,
            *args,
            OWNER=sends == self._options.by_sender,
            PER_RELATION=self._values.ndim == 5,
            D=self._values.shape[-1],
            PRECISION=precision(self._values.dtype),
            BLOCK_K=self._depth,
        )

    def weighted_sum(self, source: Tensor, out: Tensor, *, sends: bool) -> None:
        chunks = -(-source.shape[-1] // self._depth)
        self._run(kernels.weighted_sum, chunks, sends, *_rows(source), out, row_strides(out))

    def score_gradients(self, grad: Tensor, out: Tensor, *, sends: bool) -> None:
        own, other = (self._values, grad) if sends else (grad, self._values)
        self._run(kernels.score_gradients, 1, sends, *_rows(own), *_rows(other), out)


def attention_forward(receiver: Tensor, sender: Tensor, values: Tensor, *rest: Any) -> Tensor:
    out = new_attention_output(values)
    _Pass(receiver, sender, values, *rest).weighted_sum(values, out, sends=False)
    return out


def attention_backward(
    grad: Tensor,
    receiver: Tensor,
    sender: Tensor,
    values: Tensor,
    edges: Tensor,
    seed: Tensor | None,
    options: Options,
) -> tuple[Tensor, ...]:
    grads = new_attention_grads(receiver, values)
    grad = unit_stride(grad)
    backward = _Pass(receiver, sender, unit_stride(values), edges, seed, options)
    backward.weighted_sum(grad, grads[2], sends=True)
    for sends in (options.by_sender, not options.by_sender):
        backward.score_gradients(grad, grads[sends], sends=sends)
    return grads

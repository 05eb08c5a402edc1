"""A hop on the CUDA backend: torch's products, and between them csrc/cuda/hop.cu, which has the formulas.

The structs mirror csrc/abi.h.
"""

from collections.abc import Sequence
from ctypes import Structure, c_int32, c_void_p

import torch
from torch import Tensor

from amgn_kernels.backends import cuda
from amgn_kernels.backends.abi import fields
from amgn_kernels.ops.hop.arguments import HALVES, Update
from amgn_kernels.ops.hop.weight_gradients import weight_gradients
from amgn_kernels.ops.relation_attention.native import Problem, problem
from amgn_kernels.runtime.arguments import aligned
from amgn_kernels.runtime.workspace import Part, carve

MOST_NODES = 2**24  # A warp walks a node's cells, so no bitmask that fits in memory is too large.


class Stage(Structure):
    _fields_ = fields(("problem", Problem), ("rows projected activated weights table", c_void_p))


class HopStep(Structure):
    _fields_ = fields(("done next", Stage), ("score_weight proj_weight nodes out", c_void_p))


class HopGradient(Structure):
    _fields_ = fields(
        ("stage", Stage), ("grad", c_void_p), ("grad_width", c_int32), ("padded_grad out", c_void_p)
    )


def _width(dim: int) -> int:
    """cuBLAS's fastest kernels need rows of whole 16 bytes."""
    return (dim + 7) // 8 * 8


def new_hop_outputs(nodes: Tensor, updates: int, training: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the `Stage` tables, and the other buffers of the stages. Inference reuses one stage's."""
    graphs, count, dim = nodes.shape
    width = _width(dim)
    kept, planes = (updates, 3) if training else (1, 2)
    return (
        nodes.new_empty(nodes.shape),
        nodes.new_empty(updates, graphs, HALVES + 2, count, dtype=torch.float32),
        nodes.new_empty(kept * (planes * graphs * count + width + HALVES), width),
    )


class _Stages:
    """Where each update's buffers lie: first all the rows, then the projections, weights and activations."""

    def __init__(
        self, nodes: Tensor, edges: Tensor, updates: Sequence[Update], saved: Sequence[Tensor], training: bool
    ) -> None:
        graphs, count, dim = nodes.shape
        self.height, self.width, self.kept = graphs * count, _width(dim), len(updates) if training else 1
        plane, square = self.height * self.width, (self.width + HALVES) * self.width
        tables, self.rows = saved[0], Part(saved[1], 0)
        self.projected = self.rows.after(self.kept * plane)
        self.weights = self.projected.after(self.kept * plane)
        activated = self.weights.after(self.kept * square)
        self.stages = []
        for u, update in enumerate(updates):
            k = u % self.kept
            self.stages.append(
                Stage(
                    problem(edges, nodes, update.options),
                    self.rows.after(k * plane).data_ptr(),
                    self.projected.after(k * plane).data_ptr(),
                    activated.after(k * plane).data_ptr() if training else None,
                    self.weights.after(k * square).data_ptr(),
                    tables.data_ptr() + 4 * u * tables.stride(0),
                )
            )

    def planes(self, part: Part, width: int) -> Sequence[Tensor]:
        return part.strided((self.kept, self.height, width), (self.height * width, width, 1)).unbind()

    def matrices(self, shape: tuple[int, int], strides: tuple[int, int]) -> Sequence[Tensor]:
        step = (self.width + HALVES) * self.width
        return self.weights.strided((self.kept, *shape), (step, *strides)).unbind()


def hop_forward(
    nodes: Tensor, edges: Tensor, updates: Sequence[Update], training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    nodes, edges = aligned(nodes), edges.contiguous()
    outputs = new_hop_outputs(nodes, len(updates), training)
    work = _Stages(nodes, edges, updates, outputs[1:], training)
    width, ends = work.width, (nodes.data_ptr(), outputs[0].data_ptr())
    rows, projected = work.planes(work.rows, width), work.planes(work.projected, width)
    transposed, done = work.matrices((width, width), (1, width)), Stage()
    for u, (update, stage) in enumerate(zip(updates, work.stages, strict=True)):
        score, proj, k = aligned(update.score), aligned(update.proj), u % work.kept
        cuda.call(
            "amgn_hop_step", HopStep(done, stage, score.data_ptr(), proj.data_ptr(), *ends), nodes.device
        )
        torch.mm(rows[k], transposed[k], out=projected[k])
        done = stage
    cuda.call("amgn_hop_step", HopStep(done, Stage(), None, None, *ends), nodes.device)
    return outputs


def hop_backward(
    grad: Tensor, tables: Tensor, buffers: Tensor, nodes: Tensor, edges: Tensor, updates: Sequence[Update]
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    grad, edges, saved = aligned(grad), edges.contiguous(), (tables.contiguous(), aligned(buffers))
    work, dim = _Stages(nodes, edges, updates, saved, True), nodes.shape[2]
    width, tall = work.width, work.width + HALVES
    (left,) = carve(nodes, len(updates) * work.height * tall)
    total = nodes.new_empty(work.height, width)
    steps = zip(work.stages, work.planes(left, tall), work.matrices((tall, width), (width, 1)), strict=True)
    source: tuple[int, int, int | None] = grad.data_ptr(), dim, total.data_ptr()
    for stage, plane, weights in reversed(list(steps)):
        cuda.call("amgn_hop_gradient", HopGradient(stage, *source, plane.data_ptr()), nodes.device)
        total.addmm_(plane, weights)
        source = total.data_ptr(), width, None
    grad_nodes = total.as_strided(nodes.shape, (nodes.shape[1] * width, width, 1))
    if width != dim:
        grad_nodes = grad_nodes.clone(memory_format=torch.contiguous_format)
    return grad_nodes, *weight_gradients(nodes, updates, width, left, work.rows)

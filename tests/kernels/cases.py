"""Seeded inputs for the kernel tests."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn_kernels import backends, parity
from amgn_kernels.runtime.torch_private import COMPILER_TRACES

FUSED = ["cpp-portable", "cpp-avx2", "cpp-avx512", "triton", "cuda"]

HAS_TRITON = backends.missing_triton() is None  # The oldest releases of torch come with too old a one.

needs_tracing = pytest.mark.skipif(not COMPILER_TRACES, reason="this torch.compile runs our code eagerly")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


class Target(NamedTuple):
    name: str
    device: torch.device

    @property
    def interpreted(self):
        return self.name == "triton" and self.device.type == "cpu"

    def graphs(self, count):
        """So many, or a few for CUDA on host threads, which is slow and treats all batches alike."""
        return min(count, 4) if self.name == "cuda" and self.device.type == "cpu" else count


def host_build_command(library):
    """Compiles csrc/cuda for host threads. A misaligned pack, which would fault on a GPU, aborts."""
    here = Path(__file__).parent
    flags = "-std=c++20 -O1 -shared -fPIC -pthread -fno-strict-aliasing -Wno-volatile"
    flags += " -U_FORTIFY_SOURCE"  # It would refuse a jump to another fibre's stack.
    flags += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"
    sources = sorted(here.parents[1].glob("csrc/cuda/*.cu"))
    return ["c++", *flags.split(), "-include", here / "cuda_shim.h", "-x", "c++", *sources, "-o", library]


def random_edges(graphs, nodes, density):
    """Directed, with every bit in use, and with a fifth of the nodes receiving nothing."""
    linked = torch.rand(graphs, 8, nodes, nodes) < density
    if density < 1:
        linked &= torch.rand(graphs, 1, nodes, 1) > 0.2
    bits = torch.arange(8, dtype=torch.uint8)[:, None, None]
    return (linked.view(torch.uint8) << bits).sum(1, dtype=torch.uint8)


def update_inputs(edges, dim, relations, dtype=torch.float32, device="cpu"):
    """nodes, edges, score_weight, proj_weight"""
    nodes = torch.randn(*edges.shape[:2], dim)
    score, proj = (
        torch.randn(relations, 2, dim) / max(dim, 1) ** 0.5,
        torch.randn(dim, dim) / max(dim, 1) ** 0.5,
    )
    nodes, score, proj = (tensor.to(device, dtype) for tensor in (nodes, score, proj))
    return nodes, edges.to(device), score, proj


def hop_inputs(edges, dim, groups, dtype=torch.float32, device="cpu"):
    """nodes, then a score weight and a projection for each group"""
    drawn = [update_inputs(edges, dim, len(group), dtype, device) for group in groups]
    return [drawn[0][0], *(weight for inputs in drawn for weight in inputs[2:])]


def attention_inputs(edges, heads, relations, dim, per_relation=False, dtype=torch.float32, device="cpu"):
    """receiver_score, sender_score, values, edges"""
    graphs, nodes, _ = edges.shape
    receiver, sender = torch.randn(2, graphs, heads, relations, nodes).to(device, dtype)
    values = torch.randn(graphs, heads, *[relations] * per_relation, nodes, dim).to(device, dtype)
    return receiver, sender, values, edges.to(device)


def check_update(target, edges, dim, relations, dtype=torch.float32, slope=0.2):
    inputs = update_inputs(edges, dim, len(relations), dtype, target.device)
    op = parity.bind_update(inputs[1], relations, negative_slope=slope, backend=target.name)
    parity.require(parity.update_check(*inputs, relations, slope)(op))


def hop_check(edges, dim, groups, dtype, device):
    """A function that holds the backend of a name to the reference on random inputs."""
    check = parity.HopParityCheck(edges.to(device), groups, hop_inputs(edges, dim, groups, dtype, device))
    return lambda name: parity.require(check(partial(parity.bind_hop, backend=name)))


def check_hop(target, edges, dim, groups, dtype=torch.float32):
    hop_check(edges, dim, groups, dtype, target.device)(target.name)


def check_padding(target, edges, garbage, dtype=torch.float32):
    """Every third node loses its edges in these groups. What its rows hold must then change nothing else."""
    groups, padding = [(0, 1), (2,)], torch.arange(edges.shape[1]) % 3 == 1
    edges = torch.where(padding[:, None] | padding, edges & 0b11111000, edges).to(target.device)
    nodes, *weights = hop_inputs(edges, 19, groups, dtype, target.device)
    op, upstream = parity.bind_hop(edges, groups, backend=target.name), torch.randn_like(nodes)
    expected = parity.results(op, [nodes, *weights], upstream)
    for tensor in (nodes, upstream, *expected[:2]):
        tensor[:, padding] = garbage
    found = parity.results(op, [nodes, *weights], upstream)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def check_attention(target, edges, heads, relations, dim, per_relation=False, dtype=torch.float32, **options):
    inputs = attention_inputs(edges, heads, relations, dim, per_relation, dtype, target.device)
    parity.require(parity.compare_attention(target.name, *inputs, **options))


def examples(target, *strategies):
    """Runs the decorated function on seeded random values."""

    def run(check):
        @settings(max_examples=2 if target.interpreted else 30)
        @given(st.integers(0, 10_000), st.tuples(*strategies))
        def seeded(seed, values):
            torch.manual_seed(seed)
            check(*values)

        seeded()

    return run

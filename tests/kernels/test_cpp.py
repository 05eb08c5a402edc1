from functools import partial

import pytest
import torch

from amgn_kernels import backend_for, parity, relation_attention
from amgn_kernels.backends import DTYPES, cpp
from tests.kernels.cases import Target, check_update, hop_inputs, random_edges


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_auto_runs_it_on_a_cpu(dtype):
    assert backend_for("cpu", dtype) == "cpp"


def test_it_picks_the_instruction_set_that_torch_finds():
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    assert cpp.instruction_set() == expected


@pytest.mark.parametrize(
    ("graphs", "density", "dim"), [(1, 0.03, 270), (1, 1, 270), (2, 0.03, 50), (7, 0.03, 50), (43, 0.01, 20)]
)
def test_the_bits_do_not_depend_on_the_number_of_threads(graphs, density, dim, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    edges, groups = random_edges(graphs, 120 if density == 1 else 70, density), [(0, 1), (2,)]
    inputs = hop_inputs(edges, dim, groups)
    op, upstream = parity.bind_hop(edges, groups, backend="cpp"), torch.randn_like(inputs[0])
    found = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        found.append(parity.results(op, inputs, upstream))
    assert all(torch.equal(a, b) for other in found[1:] for a, b in zip(found[0], other, strict=True))


@pytest.mark.parametrize("threads", [1, 3])
def test_many_receivers_of_few_senders(threads, request):
    """There the senders are projected, and not each receiver's aggregate."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    edges = random_edges(1, 60, 0.1)
    edges[:, :45, :52] = 0
    check_update(Target("cpp", torch.device("cpu")), edges, 50, (0, 1))


@pytest.mark.parametrize("instruction_set", cpp.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_converts_and_rounds_as_torch_does(dtype, instruction_set):
    """Node 0 receives the mean of two nodes, which is exact in float32 and then rounded."""
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    every = every[~((every.float().abs() < 1e-37) & (every != 0))]  # Halving these would round in float32.
    edges = torch.tensor([[[0, 1, 1], [0, 0, 0], [0, 0, 0]]], dtype=torch.uint8)
    score = torch.zeros(1, 1, 1, 3)
    for other in (every, every.roll(1), every[torch.randperm(len(every))]):
        with cpp.use_instruction_set(instruction_set):
            out = relation_attention(
                score, score, torch.stack([every, every, other])[None, None], edges, backend="cpp"
            )
        expected = (every.float() / 2 + other.float() / 2).to(dtype)
        torch.testing.assert_close(out[0, 0, 0], expected, rtol=0, atol=0, equal_nan=True)

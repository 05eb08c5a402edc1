"""The C++ kernels around a fused layer's attention: its projections, and the listing of an adjacency."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from amgn_kernels.ops.graph_attention.adjacency import ListedAdjacency
from amgn_kernels.ops.projection import cpp as native
from amgn_kernels.ops.projection import op as projection
from amgn_kernels.runtime.torch_private import COMPILER_TRACES

cpp_targets = pytest.mark.parametrize("backend_name", ["cpp-portable", "cpp-avx2", "cpp-avx512"])


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def linears(x, weights, biases):
    return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def outcome(project, x, weights, biases, create_graph=False):
    """The results, and the gradients of whatever requires one."""
    outs = project(x, weights, biases)
    leaves = [tensor for tensor in (x, *weights, *biases) if tensor is not None and tensor.requires_grad]
    grads = torch.autograd.grad(sum(out.sin().sum() for out in outs), leaves, create_graph=create_graph)
    if create_graph:
        grads = torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)
    return [*outs, *grads]


def assert_near(found, expected):
    for got, want in zip(found, expected, strict=True):
        assert got.shape == want.shape and (got - want).norm() <= 1e-4 * want.norm().clamp(min=1)


@cpp_targets
def test_random_projections(target, two_threads):
    sizes = st.sampled_from([1, 3, 8, 16, 17, 50, 128])
    layers = st.lists(st.tuples(sizes, st.booleans(), st.booleans()), min_size=1, max_size=4)

    @settings(max_examples=20)
    @given(st.sampled_from([0, 1, 7, 48, 49, 700]), sizes, layers, st.booleans())
    def check(rows, inputs, layers, strided):
        torch.manual_seed(rows)
        x = torch.randn(rows, inputs + 3 * strided)[:, :inputs].requires_grad_(not layers[0][2] or strided)
        weights = [
            (torch.randn(size, inputs) / inputs**0.5).requires_grad_(learns) for size, _, learns in layers
        ]
        biases = [torch.randn(size, requires_grad=True) if biased else None for size, biased, _ in layers]
        found = outcome(lambda x, w, b: projection.ProjectionFunction.apply(x, *w, *b), x, weights, biases)
        assert_near(found, outcome(linears, x, weights, biases))

    check()


@pytest.mark.parametrize("use", ["eager", "compiled", "second derivative"])
def test_project_runs_the_kernel_on_many_rows(use, monkeypatch):
    if projection._instruction_set() == "portable":
        pytest.skip("without wide vectors, torch's product runs")
    called, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, *args: called.append(name) or call(name, *args))
    x, *weights, bias = (
        torch.randn(shape).div(4).requires_grad_() for shape in [(3000, 16), (20, 16), (24, 16), 20]
    )
    project = projection.project
    if use == "compiled":
        monkeypatch.delattr(torch.Tensor, "new_empty")  # Tracing must see torch's own, not the poisoned one.
        project = torch.compile(project, backend="aot_eager", fullgraph=COMPILER_TRACES)
    arguments = x, weights, [bias, None], use == "second derivative"
    assert_near(outcome(project, *arguments), outcome(linears, *arguments))
    assert called == ["amgn_project_forward", "amgn_project_backward"]


@cpp_targets
def test_random_adjacencies(target, two_threads):
    dtypes = st.sampled_from([torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool])
    forms = st.sampled_from(["batch", "transposed", "one in a batch", "one"])

    @settings(max_examples=40)
    @given(st.integers(0, 3), st.sampled_from([0, 1, 7, 8, 64, 65, 400]), dtypes, forms, st.booleans())
    def check(graphs, nodes, dtype, form, positive_only):
        torch.manual_seed(nodes)
        count = 1 if form.startswith("one") else graphs
        adj = torch.randint(-2, 3, (count, nodes, nodes)).to(dtype)
        adj = adj[0] if form == "one" else adj.mT if form == "transposed" else adj
        linked = (adj > 0 if positive_only else adj != 0).expand(graphs, nodes, nodes)
        graph, receiver, sender = linked.nonzero().unbind(1)
        listed = ListedAdjacency(adj, graphs, positive_only=positive_only)
        assert listed.edges == len(graph)
        assert torch.equal(listed.edge_index(), torch.stack([sender, receiver]) + graph * nodes)

    check()

"""How much the host does for a GPU. On the meta device, which stands in for it, reading a value fails."""

import copy
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from amgn_kernels import backends, fuse, graph_aggregate, graph_attention, parity
from amgn_kernels.backends import cuda
from amgn_kernels.backends.triton import launch
from tests.kernels.cases import hop_inputs
from tests.kernels.graph_cases import random_edge_index

PAPER = (0, 1), (2, 3), (4, 5)
_FREE = {
    "empty",
    "new_empty",
    "empty_like",
    "empty_strided",
    "_unsafe_view",
    "scalar_tensor",
    "promote_types",
}


class Host(TorchDispatchMode):
    """Lists every call of a torch operator or of our kernels, and those that start work on the device.

    An operator counts once, though some, such as a sort, start several kernels.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.launches = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name != "detach":  # Autograd makes these only for a dispatch mode.
            self.record(name, launches=not operator.is_view and name not in _FREE)
        return operator(*args, **kwargs or {})

    def record(self, name, launches=True):
        self.calls.append(name)
        self.launches += [name] * launches

    def watch(self, run):
        """The third call, which finds all its binaries cached."""
        for _ in range(3):
            self.calls, self.launches = [], []
            with (
                self,
                mock.patch("torch._C._len_torch_dispatch_stack", lambda: 0),
            ):  # Or the ops see a tracer.
                run()
        return self


@pytest.fixture(autouse=True)
def _poisoned_buffers():
    """Filling a buffer would be a launch."""


@pytest.fixture
def host(monkeypatch):
    host = Host()

    def through_triton(kernel, *_):
        host.record(f"uncached {kernel.fn.__name__}")
        binary = mock.MagicMock()
        binary.__getitem__.return_value = lambda *args: host.record(kernel.fn.__name__)
        return binary

    backends.kernels("triton", "relation_attention")  # So that it does not import the stand-in.
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "launch", through_triton)
    monkeypatch.setattr(cuda, "call", lambda name, *_: host.record(name))
    for name in ("triton", "cuda"):
        monkeypatch.setattr(backends.load(name), "refusal", lambda device, dtype: None)
    backends._choose.cache_clear()
    yield host
    backends._choose.cache_clear()
    assert not [name for name in host.calls if name.startswith("uncached")]


def hop(backend, *, backward, weights=torch.bfloat16):
    edges = torch.empty(32, 110, 110, dtype=torch.uint8, device="meta")
    nodes, *rest = hop_inputs(edges, 300, PAPER, weights, "meta")
    inputs = [tensor.requires_grad_(backward) for tensor in (nodes.bfloat16(), *rest)]
    op, upstream = parity.bind_hop(edges, PAPER, backend=backend), torch.empty_like(inputs[0])
    return (lambda: torch.autograd.grad(op(*inputs), inputs, upstream)) if backward else lambda: op(*inputs)


@pytest.mark.parametrize(
    ("backend", "backward", "launches", "calls"),
    [("triton", False, 3, 7), ("triton", True, 11, 25), ("cuda", False, 7, 16), ("cuda", True, 16, 41)],
)
def test_a_hop(host, backend, backward, launches, calls):
    host.watch(hop(backend, backward=backward))
    assert (len(host.launches), len(host.calls)) == (launches, calls), host.calls
    assert host.launches.count("bmm") == backward


def test_float32_weights_are_cast_in_one_launch_each_way(host):
    launches = host.watch(hop("triton", backward=True, weights=torch.float32)).launches
    assert len(launches) == 13 and launches[0] == launches[-1] == "_foreach_copy_"


def test_a_hops_weights_take_their_gradients_without_a_copy(host):
    assert all(grad.is_contiguous() for name in ("triton", "cuda") for grad in hop(name, backward=True)())
    host.calls.clear()


@pytest.mark.parametrize(
    ("edges", "backward", "passes"),
    [
        (200, False, ["attend"]),
        (9000, False, ["attend"] * 2),  # Only here can a node be a hub.
        (200, True, ["attend", "normalize", "owner_gradients", "sort", "index_groups", "other_gradients"]),
    ],
)
def test_graph_attention_makes_only_the_passes_that_it_needs(host, edges, backward, passes):
    query, key, value = (torch.empty(50, 2, 8, device="meta", requires_grad=backward) for _ in range(3))
    kept = torch.empty(2, edges, dtype=torch.long, device="meta")

    def run(edge_index):
        out = graph_attention(query, key, value, edge_index, backend="triton")
        return backward and torch.autograd.grad(out, (query, key, value), torch.empty_like(out))

    sorting = ["sort", "index_groups"]
    assert host.watch(lambda: run(torch.empty_like(kept))).launches == ["copy_indices", *sorting, *passes]
    assert host.watch(lambda: run(kept)).launches == [
        "copy_indices",
        *(p for p in passes if p not in sorting),
    ]


@pytest.mark.parametrize(
    ("name", "edge_dim", "launches"),
    [
        ("GATConv", None, 20),
        ("GATv2Conv", None, 23),
        ("TransformerConv", None, 21),
        ("GATConv", 4, 36),
        ("GATv2Conv", 4, 36),
        ("TransformerConv", 4, 25),
    ],
)
def test_a_fused_layer_makes_at_most_half_of_pygs_launches(host, name, edge_dim, launches):
    layer = getattr(pytest.importorskip("torch_geometric").nn, name)(16, 8, heads=2, edge_dim=edge_dim)

    def count(form, device):
        x, upstream = torch.randn(2, 300, 16).to(device)
        edge_attr = edge_dim and torch.randn(2000, edge_dim).to(device)
        new_edges = [random_edge_index(300, 300, 2000).to(device) for _ in range(3)]
        leaves = [x.requires_grad_(), *form.parameters()]
        host.watch(lambda: torch.autograd.grad(form(x, new_edges.pop(), edge_attr), leaves, upstream))
        return len(host.launches)

    pygs = count(layer, "cpu")  # Removing self loops needs their values.
    assert count(fuse(copy.deepcopy(layer), backend="triton").to("meta"), "meta") == launches <= pygs / 2


def test_graph_aggregate_makes_one_pass_for_each_result(host):
    value, relation, weight = (
        torch.empty(n, device="meta", requires_grad=True) for n in ((2, 50, 8), (2, 3, 8), 200)
    )
    edge_index, edge_type = (torch.empty(shape, dtype=torch.long, device="meta") for shape in ((2, 200), 200))

    def run():
        given = {"relation": relation, "edge_type": edge_type, "edge_weight": weight}
        out = graph_aggregate(value, edge_index, **given, backend="triton")
        torch.autograd.grad(out, (value, relation, weight), torch.empty_like(out))

    assert host.watch(run).launches == [*["copy_indices"] * 2, *["reduce_edges"] * 3, "sum_columns"]


def count_launches(host, layer, call, new_graph):
    """Forward with backward."""
    leaves = [t.requires_grad_() for t in tree_leaves(call) if torch.is_tensor(t) and t.is_floating_point()]
    upstream = [torch.empty_like(out) for out in tree_leaves(layer(*call))]

    def fresh(tensor):
        return tensor.clone() if new_graph and not tensor.is_floating_point() else tensor

    calls = [tree_map_only(torch.Tensor, fresh, call) for _ in range(3)]
    leaves += layer.parameters()
    host.watch(
        lambda: torch.autograd.grad(tree_leaves(layer(*calls.pop())), leaves, upstream, allow_unused=True)
    )
    return len(host.launches)


@pytest.mark.parametrize(
    ("name", "on_new_edges", "on_known_edges"),
    [
        ("RGCNConv", 20, 20),
        ("FastRGCNConv", 20, 20),
        ("HGTConv", 149, 149),
        ("HANConv", 122, 122),
        ("relational", 26, 20),
    ],
)
def test_a_fused_relational_layer_makes_half_the_launches_or_twenty(host, name, on_new_edges, on_known_edges):
    """GeneralizedRelationalConv does so only on edges that an earlier layer has sorted."""
    cases = pytest.importorskip("bench.kernels.relational_cases")
    size, x = cases.Size(300, 6000, 6), torch.randn(300, 16)
    if name == "relational":
        layer = pytest.importorskip("bench.kernels.relational_layers").GeneralizedRelationalConv(16, 6)
        call = x[None], torch.ones(1, 16), x[None].clone(), *size.graph()[1:3], (300, 300)
    elif "RGCN" in name:
        layer, call = getattr(cases.pyg, name)(16, 16, 6), (x, *size.graph()[1:3])
    else:
        layer = getattr(cases.pyg, name)(16, 16, (list(cases.NODE_TYPES), cases.EDGE_TYPES), heads=2)
        counts, edge_index = size.typed()
        call = tree_map_only(torch.Tensor, torch.clone, cases.as_dicts(x, edge_index, counts))
    fused = fuse(copy.deepcopy(layer), backend="triton").to("meta")
    on_meta = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), call)
    found = [count_launches(host, fused, on_meta, new_graph) for new_graph in (True, False)]
    assert found == [on_new_edges, on_known_edges]
    assert found[name == "relational"] <= max(count_launches(host, layer, call, True) / 2, 20)


def test_amgn_conv_makes_fewer_launches_than_on_pyg(host, monkeypatch):
    """It reads its edges, so they stay on the CPU, without the checks and short cuts of a CPU."""
    cases = pytest.importorskip("bench.kernels.relational_cases")
    forms, call = cases.amgn_case(16, cases.Size(300, 6000, 6))
    forms["fused"].module.backend = "triton"
    monkeypatch.setattr("amgn_kernels.ops.graph_attention.triton.edges.check_ends", lambda *_: None)
    monkeypatch.setattr("amgn_kernels.ops.numbering.MARKED_RANGE", 0)
    ours, pygs = (count_launches(host, form.module, call, True) for form in forms.values())
    assert ours == 135 < pygs

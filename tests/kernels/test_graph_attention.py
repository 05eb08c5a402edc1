"""graph_attention's backends against its reference, and the reference against the formula."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from amgn_kernels import (
    BackendUnavailable,
    graph_attention,
    parity,
    reference,
    relation_attention,
)
from amgn_kernels.ops.graph_attention import sorted_edges
from amgn_kernels.ops.relation_attention.arguments import Options
from tests.kernels.cases import HAS_TRITON, attention_inputs, random_edges
from tests.kernels.fuse_cases import KernelSpy
from tests.kernels.graph_cases import (
    SCORES,
    TERMS,
    bind,
    check_graph,
    graph_inputs,
    graph_targets,
    main_targets,
    random_edge_index,
)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", ["receiver", "sender"])
def test_the_reference_follows_the_formula(score, normalize):
    edge_index = random_edge_index(5, 4, 14)
    inputs, options = graph_inputs(
        edge_index, 5, 4, score, terms="by type", extras=True, self_loops="replace", normalize=normalize
    )
    options.pop("shared_terms", None)
    out, weights = graph_attention(**inputs, **options, backend="reference")

    edges = [(e, j, i) for e, (j, i) in enumerate(edge_index.T.tolist()) if i != j] + [
        (14 + n, n, n) for n in range(4)
    ]
    assert len(edges) < 18
    powers, w = {}, inputs.get("score_weight")
    for e, j, i in edges:
        owner, other = (i, j) if normalize == "receiver" else (j, i)
        q, k, bias = inputs["query"][owner], inputs["key"][other], inputs["edge_bias"][e]
        if score in ("scalars", "additive"):
            scores = F.leaky_relu((q + k if w is None else (w[0] * q + w[1] * k).sum(1)) + bias, 0.2)
        else:
            k = k + inputs["edge_key"][options["edge_type"][e]]
            scores = (q * k / 3**0.5 if w is None else w * F.leaky_relu(q + k, 0.2)).sum(1) + bias
        powers[e] = owner, scores.exp()
    expected, expected_weights = torch.zeros_like(out), torch.zeros_like(weights)
    for e, j, i in edges:
        expected_weights[e] = powers[e][1] / sum(
            power for owner, power in powers.values() if owner == powers[e][0]
        )
        message = inputs["value"][j] + inputs["edge_value"][options["edge_type"][e]]
        expected[i] += expected_weights[e, :, None] * options["edge_scale"][e] * message
    torch.testing.assert_close((out, weights), (expected, expected_weights))


@graph_targets
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("terms", TERMS)
def test_every_score_with_every_edge_term(target, score, terms):
    number = SCORES.index(score) + TERMS.index(terms)
    normalize, shared = ("receiver", "sender")[number % 2], number % 3 == 1
    check_graph(
        target, random_edge_index(7, 6, 30), 7, 6, score, terms=terms, normalize=normalize, shared=shared
    )


@graph_targets
@pytest.mark.parametrize(
    ("form", "normalize"), [("by edge", "receiver"), ("by head", "receiver"), ("by head", "sender")]
)
def test_edge_scale_is_learned(target, form, normalize):
    options = {
        "terms": "by type",
        "extras": True,
        "dropout": 0.3,
        "self_loops": "replace",
        "normalize": normalize,
    }
    check_graph(target, random_edge_index(7, 6, 30), 7, 6, learned_scale=form, **options)


@pytest.mark.parametrize("terms", [None, "by type", "by features"])
def test_a_bias_by_type_adds_to_each_edges_own(terms):
    inputs, options = graph_inputs(random_edge_index(7, 6, 30), 7, 6, terms=terms)
    options.pop("shared_terms", None)
    own, table = torch.randn(30, 2), torch.randn(5, 2)
    types = options.get("edge_type", torch.randint(5, (30,)))

    def by_type(table):
        return graph_attention(**inputs, **options | {"edge_type": types}, edge_bias=own, type_bias=table)

    def by_edge(table):
        return graph_attention(**inputs, **options, edge_bias=own + table[types])

    torch.testing.assert_close(*(parity.results(op, [table], inputs["query"]) for op in (by_type, by_edge)))
    with pytest.raises((IndexError, RuntimeError)):
        by_type(table[:2])


_cases = st.fixed_dictionaries(
    {
        "score": st.sampled_from(SCORES),
        "terms": st.sampled_from(TERMS),
        "heads": st.sampled_from([1, 2, 3, 4, 8]),
        "dim": st.sampled_from([1, 3, 8, 16, 17, 50, 70]),
        "value_dim": st.sampled_from([None, 1, 33]),
        "shared": st.booleans(),
        "extras": st.booleans(),
        "self_loops": st.sampled_from(["keep", "append", "replace"]),
        "normalize": st.sampled_from(["receiver", "sender"]),
        "dropout": st.sampled_from([0.0, 0.3]),
        "negative_slope": st.sampled_from([0.2, 0.0, 1.5]),
    }
)


@graph_targets
def test_random_options_and_graphs(target, dtype):
    most = 5 if target.interpreted else 60

    @settings(max_examples=4 if target.interpreted else 25)
    @given(st.integers(0, 1000), st.integers(1, most), st.integers(1, most), st.integers(0, 6 * most), _cases)
    def check(seed, senders, receivers, edges, case):
        torch.manual_seed(seed)
        check_graph(
            target, random_edge_index(senders, receivers, edges), senders, receivers, dtype=dtype, **case
        )

    check()


@main_targets
@pytest.mark.parametrize("score", ["additive", "gatv2", "dot"])
def test_one_tensor_as_query_key_and_value(target, score):
    inputs, options = graph_inputs(random_edge_index(6, 6, 20), 6, 6, score)
    weight = {name: tensor.to(target.device) for name, tensor in inputs.items() if name == "score_weight"}
    edge_index, x = options["edge_index"].to(target.device), inputs["value"].to(target.device)

    def op(backend):
        return lambda x: graph_attention(x, x, x, edge_index, score=score, **weight, backend=backend)

    parity.require(parity.ParityCheck(op("reference"), {"x": x}, torch.randn_like(x))(op(target.name)))


@graph_targets
@pytest.mark.parametrize("score", ["scalars", "additive", "gatv2", "dot"])
def test_each_gradient_can_be_the_only_one(target, score):
    inputs, options = graph_inputs(random_edge_index(6, 5, 20), 6, 5, score, terms="by features", extras=True)
    inputs = {name: tensor.to(target.device) for name, tensor in inputs.items()}
    op, upstream = bind(inputs, options, target.name, target.device), torch.randn(70, device=target.device)
    expected = parity.results(op, list(inputs.values()), upstream)[1:]
    for name, want in zip(inputs, expected, strict=True):
        leaves = inputs | {name: inputs[name].clone().requires_grad_()}
        (found,) = torch.autograd.grad(op(*leaves.values()), leaves[name], upstream)
        # On a GPU each choice of gradients is another binary.
        torch.testing.assert_close(found, want, **{"rtol": 0, "atol": 0} if found.is_cpu else {})


@pytest.mark.parametrize("score", ["additive", "gatv2", "dot"])
@pytest.mark.parametrize("terms", ["by type", "by features"])
def test_no_tensor_has_a_whole_row_for_each_edge(score, terms):
    edges, width = 2000, 64
    inputs, options = graph_inputs(
        random_edge_index(20, 20, edges), 20, 20, score, 2, width // 2, terms=terms
    )
    largest = {}
    for backend in ("cpp", "reference"):
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as run:
            parity.results(bind(inputs, options, backend), list(inputs.values()), torch.randn(20 * width))
        largest[backend] = max(event.self_cpu_memory_usage for event in run.events())
    assert largest["cpp"] < edges * width < largest["reference"] / 2


def with_hubs(nodes, edges):
    """Node 1 receives a third of the edges, and the last node sends a third."""
    edge_index = random_edge_index(nodes, nodes, edges)
    edge_index[1, ::3], edge_index[0, 1::3] = 1, nodes - 1
    return edge_index


@main_targets
@pytest.mark.parametrize(
    ("score", "terms"), [("additive", None), ("gatv2", "by features"), ("dot", "by type")]
)
def test_hubs_are_split_and_joined(target, score, terms, monkeypatch):
    edges = 300_000 if score == "additive" else 30_000
    if target.interpreted:
        edges = 100
        monkeypatch.setattr("amgn_kernels.ops.graph_attention.triton.WINDOW", 3)
        monkeypatch.setattr("amgn_kernels.ops.graph_attention.triton.MIN_CHUNK", 60)
    nodes = 5 + edges // 100
    check_graph(
        target, with_hubs(nodes, edges), nodes, nodes, score, terms=terms, shared=True, self_loops="replace"
    )


@pytest.mark.parametrize("backend_name", ["triton"])
def test_random_options_with_hubs_in_many_windows(target, monkeypatch):
    monkeypatch.setattr("amgn_kernels.ops.graph_attention.triton.WINDOW", 2)

    @settings(max_examples=6 if target.interpreted else 10)
    @given(st.integers(0, 1000), st.sampled_from(["receiver", "sender"]), _cases)
    def check(seed, normalize, case):
        torch.manual_seed(seed)
        small = {
            "heads": min(case["heads"], 2),
            "dim": min(case["dim"], 8),
            "value_dim": case["value_dim"] and 5,
        }
        check_graph(target, with_hubs(4, 56), 4, 4, **case | small | {"normalize": normalize})

    check()


@main_targets
@pytest.mark.parametrize("score", ["additive", "gatv2", "dot"])
def test_a_head_wider_than_a_tile(target, score):
    check_graph(target, random_edge_index(3, 3, 6), 3, 3, score, heads=1, dim=1100)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend_name", ["triton", "reference"])
@pytest.mark.parametrize("score", ["additive", "gatv2", "dot"])
def test_nan_in_a_node_with_no_edge_reaches_nothing(target, score):
    inputs, options = graph_inputs(random_edge_index(4, 4, 12), 5, 5, score)
    inputs = {name: tensor.to(target.device) for name, tensor in inputs.items()}
    op, upstream = bind(inputs, options, target.name, target.device), torch.randn(30, device=target.device)
    expected = parity.results(op, list(inputs.values()), upstream)
    inputs["query"][4] = inputs["key"][4] = inputs["value"][4] = upstream[24:] = torch.nan
    torch.testing.assert_close(parity.results(op, list(inputs.values()), upstream), expected)


@pytest.mark.parametrize("edges", [511, 512, 513, 1023, 1024, 1025, 1536])
def test_hubs_that_end_where_a_task_does(edges):
    receivers = torch.tensor([0, 2, 3]).repeat_interleave(edges)
    edge_index = torch.stack([torch.randint(4, receivers.shape), receivers])
    ones = torch.ones(4, 1, 2)
    out = graph_attention(torch.randn(4, 1, 2), torch.randn(4, 1, 2), ones, edge_index, backend="cpp")
    torch.testing.assert_close(out, ones * torch.tensor([1, 0, 1, 1])[:, None, None])


@pytest.mark.parametrize(
    ("score", "terms"), [("additive", None), ("gatv2", "by features"), ("dot", "by type")]
)
def test_the_same_bits_on_any_number_of_threads(score, terms, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    inputs, options = graph_inputs(with_hubs(2000, 70_000), 2000, 2000, score, terms=terms, dropout=0.1)
    upstream, found = torch.randn(2000 * 6), []
    for count in (1, 3):
        torch.set_num_threads(count)
        op = bind(inputs, options | {"edge_index": options["edge_index"].clone()}, "cpp")
        found.append(parity.results(op, list(inputs.values()), upstream))
    assert all(map(torch.equal, *found))


@main_targets
@pytest.mark.parametrize(("senders", "receivers"), [(3, 2), (0, 2), (3, 0)])
def test_no_edges_give_zeros(target, senders, receivers):
    inputs, options = graph_inputs(
        torch.zeros(2, 0, dtype=torch.long), senders, receivers, "gatv2", terms="by type"
    )
    leaves = [tensor.to(target.device) for tensor in inputs.values()]
    out, *grads = parity.results(
        bind(inputs, options, target.name, target.device), leaves, leaves[0].flatten()
    )
    assert out.shape == (receivers * 6,) and not any(tensor.any() for tensor in (out, *grads))


@main_targets
def test_strided_inputs_and_narrow_indices(target):
    joined = torch.randn(6, 3, 2, 5, device=target.device)
    edge_index = random_edge_index(6, 6, 20).to(target.device)
    query, key, value = joined[:, 0], joined[:, 1].mT.contiguous().mT, joined[:1, 2].expand(6, -1, -1)
    expected = graph_attention(
        query.contiguous(), key.contiguous(), value.contiguous(), edge_index, backend=target.name
    )
    for indices in (edge_index.int(), edge_index.to(torch.uint8), edge_index.T.contiguous().T):
        # A GPU's kernels are compiled for their strides, which can change the order of a sum.
        exact = {"rtol": 0, "atol": 0} if target.device.type == "cpu" else {}
        torch.testing.assert_close(
            graph_attention(query, key, value, indices, backend=target.name), expected, **exact
        )


@main_targets
def test_extreme_scores(target):
    edge_index = torch.tensor([[0, 1, 0, 1, 0], [0, 0, 1, 1, 2]], device=target.device)
    bias = torch.tensor([1e30, -1e30, -torch.inf, -torch.inf, torch.nan], device=target.device)[:, None]
    zeros, value = bias.new_zeros(3, 1), bias.new_tensor([1, 2, 3]).view(3, 1, 1)
    for backend in (target.name, "reference"):
        out = graph_attention(
            zeros, zeros, value, edge_index, score="additive", edge_bias=bias, backend=backend
        )
        torch.testing.assert_close(out.flatten(), bias.new_tensor([1, 0, torch.nan]), equal_nan=True)


def test_dropout_follows_the_seed_and_keeps_the_mean():
    ones, loops = torch.ones(20_000, 4, 1), torch.arange(20_000).expand(2, -1)
    outs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(graph_attention(ones, ones, ones, loops, dropout=0.25)[..., 0])
    assert torch.equal(outs[0], outs[1]) and abs(outs[0].mean() - 1) < 0.01
    assert abs((outs[0] == 0).float().mean() - 0.25) < 0.01
    draws = torch.cat([outs[0], outs[2], outs[0].roll(1, 0)], 1)
    assert (torch.corrcoef(draws.T) - torch.eye(12)).abs().max() < 0.03
    assert not graph_attention(ones, ones, ones, loops, dropout=1.0).any()


@pytest.mark.parametrize("backend", ["cpp", "triton", "reference"])
class TestOnTheHost:
    """On a GPU a bad index is a device-side assertion, which would end the other tests."""

    @pytest.fixture(autouse=True)
    def _skip_compiled_triton(self, backend):
        if backend == "triton" and (torch.cuda.is_available() or not HAS_TRITON):
            pytest.skip("needs Triton's interpreter")

    @pytest.mark.parametrize("bad", [-1, 4, 2**32, -(2**32)])
    def test_a_bad_index_is_an_error(self, backend, bad):
        inputs, options = graph_inputs(random_edge_index(4, 4, 9), 4, 4, terms="by type")
        for name, place, value in [
            ("edge_index", (0, 8), bad),
            ("edge_index", (1, 0), bad),
            ("edge_type", 3, bad * 2),
        ]:
            wrong = options[name].clone()
            wrong[place] = value
            with pytest.raises((IndexError, RuntimeError), match=name if backend != "reference" else "ind"):
                bind(inputs, options | {name: wrong}, backend)(*inputs.values())

    def test_a_changed_edge_index_is_never_taken_for_the_old_one(self, backend):
        x, edge_index = torch.randn(5, 1, 2), random_edge_index(5, 5, 12)
        changes = [
            lambda: edge_index.copy_(random_edge_index(5, 5, 12)),
            lambda: edge_index.data.copy_(random_edge_index(5, 5, 12)),
            lambda: edge_index.numpy().__setitem__((0, 0), (edge_index[0, 0].item() + 1) % 5),
        ]
        for change in changes:
            before = graph_attention(x, x, x, edge_index, backend=backend)
            change()
            after = graph_attention(x, x, x, edge_index, backend=backend)
            assert torch.equal(after, graph_attention(x, x, x, edge_index.clone(), backend=backend))
            assert not torch.equal(after, before)


@main_targets
def test_calls_share_one_sort_until_the_tensor_dies(target, monkeypatch):
    monkeypatch.setattr(sorted_edges, "_kept", {})
    x, edge_index = torch.randn(5, 1, 2, device=target.device), random_edge_index(5, 5, 12).to(target.device)
    found = []
    for _ in range(2):
        graph_attention(x, x, x, edge_index, backend=target.name)
        found += [edges for _, edges in sorted_edges._kept.values()]
    assert len(found) == 2 and found[0] is found[1]
    del edge_index
    assert not sorted_edges._kept
    others = [x.new_zeros((2, 0), dtype=torch.long) for _ in range(70)]
    for other in others:
        graph_attention(x, x, x, other, backend=target.name)
    assert len(sorted_edges._kept) == 64


def test_backward_uses_the_edges_that_forward_saw():
    x, edge_index = torch.randn(5, 1, 2, requires_grad=True), random_edge_index(5, 5, 12)
    expected = torch.autograd.grad(graph_attention(x, x, x, edge_index).square().sum(), x)
    out = graph_attention(x, x, x, edge_index)
    edge_index.fill_(99)
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), x), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": "cosine"}, "score must be one of"),
        ({"score": "gatv2"}, "needs a score_weight"),
        ({"score_weight": torch.ones(2, 3)}, "takes none"),
        ({"score": "gatv2", "score_weight": torch.ones(3, 2)}, "score_weight must have shape"),
        ({"score": "additive"}, r"query must have shape \(nodes, 2\)"),
        ({"score": "additive", "score_weight": torch.ones(2, 2, 3), "scale": 2}, "no scale"),
        ({"key": torch.ones(3, 2, 3)}, "key must have shape"),
        ({"key": torch.ones(4, 3, 2)}, "key must have shape"),
        ({"value": torch.ones(4, 6)}, "value must have shape"),
        ({"value": torch.ones(4, 2, 3, dtype=torch.long)}, "floating point"),
        ({"normalize": "sender"}, "query must have shape"),
        ({"normalize": "both"}, "normalize must be"),
        ({"edge_index": torch.zeros(2, 9)}, "must hold integers"),
        ({"edge_index": torch.zeros(9, 2, dtype=torch.long)}, r"shape \(2, edges\)"),
        ({"edge_bias": torch.ones(9, 2), "self_loops": "append"}, r"edge_bias must have shape \(13, 2\)"),
        ({"edge_key": torch.ones(8, 2, 3)}, "edge_key must have shape"),
        ({"edge_type": torch.zeros(9, dtype=torch.long)}, "rows of edge_key or edge_value"),
        ({"edge_type": torch.zeros(9), "edge_value": torch.ones(1, 2, 3)}, "edge_type must hold integers"),
        ({"edge_attr": torch.ones(9, 2), "edge_key": torch.ones(3, 2, 3)}, "edge_attr must have shape"),
        ({"edge_scale": torch.ones(9, 3)}, "edge_scale must have shape"),
        ({"type_bias": torch.ones(3, 2)}, "type_bias needs edge_type"),
        ({"edge_bias": torch.ones(3, 2), "edge_type": torch.zeros(9, dtype=torch.long)}, "as type_bias"),
        ({"edge_scale": torch.ones(9, device="meta")}, "one device"),
        ({"self_loops": True}, "self_loops must be one of"),
        ({"dropout": 1.5}, "dropout must lie"),
    ],
)
def test_bad_arguments_are_named(change, message):
    inputs, options = graph_inputs(random_edge_index(4, 5, 9), 4, 5)
    with pytest.raises(ValueError, match=message):
        graph_attention(**inputs | options | change)


def test_limits_are_refused_at_once():
    x, edge_index = torch.ones(1, 1, 1), torch.zeros(2, 1, dtype=torch.long)
    with pytest.raises(ValueError, match="at most 2,147,483,647 edges"):
        graph_attention(x, x, x, edge_index.expand(2, 2**31))
    with pytest.raises(IndexError, match="0 senders"):
        graph_attention(x, x[:0], x[:0], edge_index)
    with pytest.raises(BackendUnavailable, match="use triton"):
        graph_attention(x, x, x, edge_index, backend="cuda")


@main_targets
@pytest.mark.parametrize(
    ("relations", "per_relation", "normalize"),
    [(1, True, "sender"), (2, False, "receiver"), (3, True, "sender")],
)
def test_relation_attention_lists_large_graphs_as_edges(
    target, relations, per_relation, normalize, monkeypatch
):
    count = 513
    if target.interpreted:
        count = 6
        monkeypatch.setattr("amgn_kernels.ops.relation_attention.op.MAX_NODES", 5)
    inputs = attention_inputs(
        random_edges(2, count, 2 / count), 2, relations, 3, per_relation, device=target.device
    )
    options, spy = Options(tuple(range(relations)), 0.2, normalize == "sender"), KernelSpy(monkeypatch)
    check = parity.ParityCheck(
        lambda *leaves: reference.relation_attention(*leaves, inputs[3], None, options),
        dict(zip(["receiver_score", "sender_score", "values"], inputs, strict=False)),
        torch.randn(2, 2, count, 3, device=target.device),
    )
    parity.require(
        check(
            lambda *leaves: relation_attention(*leaves, inputs[3], normalize=normalize, backend=target.name)
        )
    )
    assert spy.backends == {target.name}

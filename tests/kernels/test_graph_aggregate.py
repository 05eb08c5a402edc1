"""graph_aggregate on each backend against its reference, and the reference against a loop over edges."""

import pytest
import torch
from hypothesis import strategies as st

from amgn_kernels import BackendUnavailable, graph_aggregate, parity
from amgn_kernels.ops.graph_aggregate.arguments import REDUCTIONS, AggregateOptions
from amgn_kernels.ops.graph_aggregate.autograd import aggregate_op
from amgn_kernels.ops.graph_attention.operator import sort_op
from amgn_kernels.runtime import fallback
from amgn_kernels.runtime.torch_private import COMPILER_TRACES
from tests.kernels.cases import examples, needs_gpu
from tests.kernels.graph_cases import (
    aggregate_inputs,
    bind_aggregate,
    graph_targets,
    main_targets,
    random_edge_index,
)

reductions = pytest.mark.parametrize("reduce", REDUCTIONS)
MESSAGES = (None, "mul", "add")


def check(target, *args, dtype=torch.float32, **kwargs):
    inputs, options = aggregate_inputs(*args, **kwargs)
    inputs = {name: tensor.to(target.device, dtype) for name, tensor in inputs.items()}
    oracle, op = (bind_aggregate(inputs, options, name, target.device) for name in ("reference", target.name))
    parity.require(parity.ParityCheck(oracle, inputs, torch.randn_like(oracle(*inputs.values())))(op))


def with_hubs(nodes, edges):
    edge_index = random_edge_index(nodes, nodes, edges)
    edge_index[0, ::2], edge_index[1, edges // 2 :] = 1, 2
    return edge_index


@reductions
@pytest.mark.parametrize("message", MESSAGES)
def test_the_reference_is_the_formula_edge_by_edge(reduce, message):
    inputs, options = aggregate_inputs(random_edge_index(5, 4, 14), 5, 4, message=message, reduce=reduce)

    def by_edge(value, edge_weight, relation=None):
        received = [[] for _ in range(4)]
        for edge, (j, i) in enumerate(options["edge_index"].T):
            row = value[j]
            if message:
                row = getattr(torch, message)(row, relation[options["edge_type"][edge]])
            received[i].append(edge_weight[edge] * row)
        function = {"max": torch.amax, "min": torch.amin}.get(reduce) or getattr(torch, reduce)
        return torch.stack([function(torch.stack(rows), 0) if rows else torch.zeros(3) for rows in received])

    upstream = torch.randn(4, 3)
    found = [
        parity.results(op, list(inputs.values()), upstream)
        for op in (bind_aggregate(inputs, options, "reference"), by_edge)
    ]
    torch.testing.assert_close(*found)


@graph_targets
@reductions
def test_any_shapes_and_options(target, reduce):
    sizes = (
        st.integers(1, 9),
        st.integers(1, 9),
        st.integers(0, 40),
        st.sampled_from([1, 3, 8, 17, 32, 70, 144]),
    )
    choices = st.sampled_from(MESSAGES), st.sampled_from([None, 1, 3]), st.booleans(), st.booleans()

    @examples(target, *sizes, *choices)
    def _(senders, receivers, edges, width, message, batch, weighted, shared):
        options = {
            "message": message,
            "batch": batch,
            "weighted": weighted,
            "shared": shared,
            "reduce": reduce,
        }
        check(target, random_edge_index(senders, receivers, edges), senders, receivers, width, **options)


@graph_targets
@pytest.mark.parametrize(
    ("reduce", "message"), [("sum", "mul"), ("mean", "add"), ("max", "mul"), ("min", "add")]
)
def test_hubs_at_both_ends_and_in_one_type(target, reduce, message):
    edges = 600 if target.interpreted else 4000
    check(target, with_hubs(3, edges), 3, 3, 5, message=message, reduce=reduce, batch=2, types=1)


@main_targets
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_each_dtype(target, dtype, reduce):
    check(target, random_edge_index(6, 5, 30), 6, 5, 20, reduce=reduce, dtype=dtype)


@main_targets
@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_ties_share_a_gradient_and_nan_and_infinity_come_through(target, reduce, sign):
    value = sign * torch.tensor([[0.0, -torch.inf, 1], [0, -torch.inf, torch.nan], [-1, -torch.inf, 2]])
    edge_index = torch.tensor([[0, 1, 2], [1, 1, 1]], device=target.device)
    out, grad = parity.results(
        lambda x: graph_aggregate(x, edge_index, reduce=reduce, backend=target.name),
        [value.to(target.device)],
        torch.ones(3, 3, device=target.device),
    )
    expected = torch.tensor([[0, 0, 0], [0, -sign * torch.inf, torch.nan], [0, 0, 0]])
    torch.testing.assert_close(out.cpu(), expected, equal_nan=True)
    assert grad[:, 0].tolist() == [0.5, 0.5, 0]


@main_targets
def test_strides_and_small_index_types_change_no_bit(target):
    inputs, options = aggregate_inputs(random_edge_index(6, 6, 30), 6, 6, 9, batch=2)
    leaves = [tensor.to(target.device) for tensor in inputs.values()]
    strided = [tensor.repeat_interleave(2, -1)[..., ::2] for tensor in leaves]
    strided[0] = leaves[0].transpose(0, 1).contiguous().transpose(0, 1)
    narrow = options | {
        "edge_index": options["edge_index"].T.int().contiguous().T,
        "edge_type": options["edge_type"].byte(),
    }
    upstream = torch.randn(9, device=target.device).expand(2, 6, 9)
    expected = parity.results(
        bind_aggregate(inputs, options, target.name, target.device), leaves, upstream.clone()
    )
    found = parity.results(bind_aggregate(inputs, narrow, target.name, target.device), strided, upstream)
    assert all(map(torch.equal, found, expected))


@reductions
def test_cpp_gives_the_same_bits_on_any_number_of_threads(reduce, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    inputs, options = aggregate_inputs(with_hubs(300, 9000), 300, 300, 24, batch=2, reduce=reduce)
    op, upstream, found = bind_aggregate(inputs, options, "cpp"), torch.randn(2, 300, 24), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(parity.results(op, list(inputs.values()), upstream))
    assert all(map(torch.equal, *found))


@main_targets
def test_changed_types_are_seen_and_cannot_reach_an_earlier_calls_gradient(target):
    value, edge_index = (
        torch.ones(1, 1, device=target.device),
        torch.zeros(2, 1, dtype=torch.long, device=target.device),
    )
    relation, edge_type = (
        torch.tensor([[2.0], [3.0]], device=target.device, requires_grad=True),
        edge_index[0].clone(),
    )
    outs = []
    for kind in (0, 1):
        edge_type.fill_(kind)
        outs.append(
            graph_aggregate(value, edge_index, relation=relation, edge_type=edge_type, backend=target.name)
        )
    assert [out.item() for out in outs] == [2, 3]
    assert torch.autograd.grad(outs[0], relation)[0].flatten().tolist() == [1, 0]


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (
            {"edge_index": torch.tensor([[0, 4], [0, 0]])},
            IndexError,
            "senders in edge_index must lie in 0..3",
        ),
        ({"num_receivers": 1}, IndexError, "receivers in edge_index must lie in 0..0"),
        ({"edge_type": torch.tensor([0, -1])}, IndexError, "edge_type must lie in 0..1"),
        ({"relation": torch.ones(0, 3)}, IndexError, "no types"),
        ({"edge_index": torch.ones(2, 2)}, ValueError, "edge_index must hold integers"),
        ({"edge_type": torch.zeros(3, dtype=torch.long)}, ValueError, "edge_type must hold"),
        ({"edge_type": None}, ValueError, "both relation and edge_type"),
        ({"relation": torch.ones(2, 4)}, ValueError, "relation must have shape"),
        ({"relation": torch.ones(1, 2, 3)}, ValueError, "relation must have shape"),
        ({"edge_weight": torch.ones(3)}, ValueError, "edge_weight must have shape"),
        ({"value": torch.ones(4)}, ValueError, "value must have shape"),
        ({"value": torch.ones(4, 3, dtype=torch.long)}, ValueError, "floating point"),
        ({"edge_weight": torch.ones(2, device="meta")}, ValueError, "one device"),
        ({"reduce": "amax"}, ValueError, "reduce must be"),
        ({"message": "sub"}, ValueError, "message must be"),
        ({"num_receivers": -1}, ValueError, "negative"),
        ({"backend": "cuda"}, BackendUnavailable, "has no graph_aggregate"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, text):
    call = {
        "value": torch.ones(4, 3),
        "edge_index": torch.tensor([[0, 1], [2, 3]]),
        "relation": torch.ones(2, 3),
    }
    with pytest.raises(error, match=text):
        graph_aggregate(**call | {"edge_type": torch.tensor([0, 1])} | change)


class TestWithTorch:
    @pytest.fixture(autouse=True)
    def _poisoned_buffers(self):
        """Tracing must see torch's own new_empty."""

    @main_targets
    def test_opcheck(self, target):
        inputs, options = aggregate_inputs(random_edge_index(4, 3, 9), 4, 3, batch=2)
        value, weight, relation = (tensor.to(target.device).requires_grad_() for tensor in inputs.values())
        edge_index, edge_type = (options[name].to(target.device) for name in ("edge_index", "edge_type"))
        packed = sort_op(edge_index, 4, 3, 0) if target.name == "triton" else None
        call = (
            value,
            relation,
            weight,
            None,
            None,
            edge_index,
            edge_type,
            packed,
            *AggregateOptions(3, reduce="max"),
        )
        assert set(torch.library.opcheck(aggregate_op, (*call, target.name, "out")).values()) == {"SUCCESS"}

    @main_targets
    def test_it_compiles_as_one_graph_for_changing_sizes(self, target):
        torch.compiler.reset()

        def run(value, relation, weight, edge_index, edge_type):
            given = {"relation": relation, "edge_type": edge_type, "edge_weight": weight}
            return graph_aggregate(value * 2, edge_index, **given, reduce="mean", backend=target.name).sin()

        compiler = "inductor" if target.device.type == "cuda" else "aot_eager"
        compiled = torch.compile(run, fullgraph=COMPILER_TRACES, dynamic=True, backend=compiler)
        for nodes, edges in ((5, 12), (7, 17)):
            leaves = [torch.randn(shape, device=target.device) for shape in ((nodes, 3), (4, 3), edges)]
            rest = (
                random_edge_index(nodes, nodes, edges).to(target.device),
                torch.randint(4, (edges,)).to(target.device),
            )
            found = [
                parity.results(lambda *x, f=f, rest=rest: f(*x, *rest), leaves, leaves[0])
                for f in (compiled, run)
            ]
            torch.testing.assert_close(*found)

    def test_autocast_sets_the_results_dtype(self):
        inputs, options = aggregate_inputs(random_edge_index(6, 6, 20), 6, 6)
        op, upstream = bind_aggregate(inputs, options, "cpp"), torch.randn(6, 3)
        with torch.autocast("cpu", torch.float16):
            out, *grads = parity.results(op, list(inputs.values()), upstream)
        assert out.dtype == torch.float16
        expected = parity.results(op, list(inputs.values()), upstream)
        torch.testing.assert_close([out.float(), *grads], expected, rtol=1e-2, atol=1e-2)

    def test_second_derivatives_and_transforms_take_the_reference_and_say_so(self, caplog):
        fallback._warn.cache_clear()
        (inputs, options), found = aggregate_inputs(random_edge_index(6, 6, 20), 6, 6), []
        for backend in ("cpp", "reference"):
            op, leaves = (
                bind_aggregate(inputs, options, backend),
                [t.clone().requires_grad_() for t in inputs.values()],
            )
            grads = torch.autograd.grad(op(*leaves).square().sum(), leaves, create_graph=True)
            second = torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)
            found.append((second, torch.func.jacfwd(op)(*inputs.values())))
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
        assert len(caplog.messages) == 2


@needs_gpu
@reductions
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_on_a_gpu_it_repeats_its_bits_never_waits_and_replays_as_a_cuda_graph(reduce, request):
    edge_index = with_hubs(900, 40_000).cuda()
    inputs, options = aggregate_inputs(edge_index, 900, 900, 96, batch=3, reduce=reduce)
    op, leaves = bind_aggregate(inputs, options, "triton", "cuda"), [t.cuda() for t in inputs.values()]
    expected = parity.results(op, leaves, leaves[0])
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    found = parity.results(op, leaves, leaves[0])
    torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, found, expected))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = parity.results(op, leaves, leaves[0])
    edge_index.random_(900)
    graph.replay()
    assert all(map(torch.equal, captured, parity.results(op, leaves, leaves[0])))

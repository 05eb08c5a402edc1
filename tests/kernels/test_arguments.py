import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import amgn_kernels as kernels
from tests.kernels.cases import attention_inputs, random_edges, update_inputs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes": torch.zeros(5, 4)}, "nodes must have shape"),
        ({"nodes": torch.zeros(2, 5, 4, dtype=torch.long)}, "floating point"),
        ({"edges": torch.zeros(2, 5, 5, dtype=torch.long)}, "pack_edge_types"),
        ({"edges": torch.zeros(2, 5, 6, dtype=torch.uint8)}, r"\(2, 5, 5\)"),
        ({"score_weight": torch.zeros(3, 2, 4)}, r"score_weight must have shape \(2, 2, 4\)"),
        ({"proj_weight": torch.zeros(4, 5)}, "proj_weight"),
        ({"proj_weight": torch.zeros(4, 4, device="meta")}, "one device"),
        ({"relations": (1, 1)}, "different bit numbers"),
        ({"relations": (0, 8)}, "from 0 to 7"),
        ({"relations": ()}, "1 to 8"),
        ({"backend": "fast"}, "backend must be"),
    ],
)
def test_group_update_names_the_wrong_argument(change, message):
    names = "nodes", "edges", "score_weight", "proj_weight"
    arguments = dict(zip(names, update_inputs(random_edges(2, 5, 0.5), 4, 2), strict=True), relations=(0, 1))
    with pytest.raises(ValueError, match=message):
        kernels.group_update(**arguments | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"receiver_score": torch.zeros(2, 2, 9, 5)}, "R in 1..8"),
        ({"sender_score": torch.zeros(2, 2, 3, 4)}, "sender_score"),
        ({"values": torch.zeros(2, 2, 2, 5, 4)}, "values must have shape"),
        ({"normalize": "both"}, "normalize"),
        ({"dropout": 1.5}, "dropout"),
    ],
)
def test_relation_attention_names_the_wrong_argument(change, message):
    names = "receiver_score", "sender_score", "values", "edges"
    arguments = dict(zip(names, attention_inputs(random_edges(2, 5, 0.5), 2, 3, 4), strict=True))
    with pytest.raises(ValueError, match=message):
        kernels.relation_attention(**arguments | change)


@pytest.mark.parametrize(
    ("backend", "nodes", "dtype", "reason"),
    [
        ("cpp", 4, torch.float64, "float64"),
        ("cuda", 4, torch.float32, "cuda"),
    ],
)
def test_a_named_backend_raises_and_never_falls_back(backend, nodes, dtype, reason):
    inputs = update_inputs(random_edges(1, nodes, 0.1), 2, 1, dtype)
    with pytest.raises(kernels.BackendUnavailable, match=reason):
        kernels.group_update(*inputs, relations=(0,), backend=backend)


@given(seed=st.integers(0, 1000), relations=st.integers(1, 8))
def test_masks_and_edge_lists_pack_alike(seed, relations):
    torch.manual_seed(seed)
    masks = torch.rand(3, relations, 4, 4) < 0.5
    edges = kernels.pack_masks(masks)
    assert torch.equal(kernels.unpack_edges(edges, range(relations)), masks)
    graph, relation, receiver, sender = masks.nonzero().unbind(1)
    index, batch = torch.stack([graph * 4 + sender, graph * 4 + receiver]), torch.arange(12) // 4
    assert torch.equal(kernels.pack_edge_index(index, relation, num_nodes=12, batch=batch), edges)


def test_edge_types_count_from_one():
    types = torch.tensor([[[0, 1, 2], [3, 7, 8], [0, 0, 0]]])
    with pytest.warns(UserWarning, match="taken for receivers"):
        assert kernels.pack_edge_types(types).tolist() == [[[0, 1, 2], [4, 64, 128], [0, 0, 0]]]
    for wrong in (types + 1, types - 1, types / 2):
        with pytest.raises(ValueError, match="edge types"):
            kernels.pack_edge_types(wrong, rows="receivers")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("most", [None, 2, 6])
def test_pygs_dense_adjacency_packs_as_its_edge_list_does(most):
    to_dense_adj = pytest.importorskip("torch_geometric").utils.to_dense_adj
    edge_index, edge_type = torch.tensor([[0, 1, 3, 4], [1, 2, 4, 4]]), torch.tensor([0, 7, 2, 1])
    placing = {"batch": torch.tensor([0, 0, 0, 1, 1]), "max_num_nodes": most}
    typed, plain = (kernels.pack_edge_index(edge_index, t, num_nodes=5, **placing) for t in (edge_type, None))
    assert torch.equal(
        kernels.pack_edge_types(to_dense_adj(edge_index, edge_attr=edge_type + 1, **placing), rows="senders"),
        typed,
    )
    adj = to_dense_adj(edge_index, **placing)
    assert torch.equal(kernels.pack_edge_types(adj, rows="senders"), plain)
    assert torch.equal(kernels.pack_masks(adj[:, None], rows="senders"), plain)
    assert torch.equal(kernels.pack_edge_types(adj.maximum(adj.mT)), plain | plain.mT)
    with pytest.raises(ValueError, match="rows='senders' for PyG"):
        kernels.pack_edge_types(adj)


@pytest.mark.parametrize(("copies", "relation"), [(2, 0), (3, 0), (2, 7), (256, 0), (257, 0)])
def test_a_repeated_edge_is_refused(copies, relation):
    with pytest.raises(ValueError, match="twice"):
        kernels.pack_edge_index(
            torch.tensor([[0], [1]]).repeat(1, copies), torch.full((copies,), relation), num_nodes=2
        )


def test_an_edge_between_graphs_is_refused():
    with pytest.raises(ValueError, match="two graphs"):
        kernels.pack_edge_index(torch.tensor([[0], [1]]), num_nodes=2, batch=torch.tensor([0, 1]))


def test_importing_the_kernels_loads_nothing_heavy():
    heavy = {"transformers", "spacy", "deepspeed", "torch_geometric", "amgn"}
    code = f"import sys, amgn_kernels; print(sorted({heavy} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )

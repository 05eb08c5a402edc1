"""Train a small reader shaped like QA-GNN with and without `fuse`: `python -m bench.fuse_example`.

Each answer choice has a knowledge subgraph, whose first node stands for the question. The task is synthetic:
the right choice is the one whose first node receives an edge of relation 0.
"""

import copy
import statistics
import time
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import amgn_kernels
from amgn_kernels.bench import layer_graphs
from bench.kernels.reader_layers import GATConvE, edge_encoder

CONCEPTS, NODE_TYPES, RELATIONS, CHOICES = 1000, 4, 38, 4


class Batch(NamedTuple):
    concepts: Tensor  # (questions, choices, nodes)
    node_type: Tensor  # (all nodes,)
    edge_index: Tensor
    edge_type: Tensor
    answers: Tensor  # (questions,)


class Reader(nn.Module):
    def __init__(self, dim: int, depth: int = 3) -> None:
        super().__init__()
        self.concepts, self.node_types = nn.Embedding(CONCEPTS, dim), nn.Embedding(NODE_TYPES, dim)
        encoder = edge_encoder(dim, NODE_TYPES, RELATIONS)
        self.layers = nn.ModuleList(GATConvE(dim, NODE_TYPES, RELATIONS, encoder) for _ in range(depth))
        self.score = nn.Linear(2 * dim, 1, bias=False)

    def forward(self, batch: Batch) -> Tensor:
        """(questions, choices) logits."""
        x, extra = self.concepts(batch.concepts.flatten()), self.node_types(batch.node_type)
        for layer in self.layers:
            x = x + F.gelu(layer(x, batch.edge_index, batch.edge_type, batch.node_type, extra))
        x = x.view(*batch.concepts.shape, -1)
        return self.score(torch.cat([x[:, :, 0], x.mean(2)], 2))[..., 0]


def random_batch(questions: int, nodes: int) -> Batch:
    graph = layer_graphs.batch([nodes] * questions * CHOICES, layer_graphs.with_hubs(10, 0.7), RELATIONS - 1)
    answers = torch.randint(CHOICES, (questions,))
    marked = (torch.arange(questions) * CHOICES + answers).repeat_interleave(8) * nodes
    clues = torch.stack([marked + torch.randint(1, nodes, marked.shape), marked])
    return Batch(
        torch.randint(CONCEPTS, (questions, CHOICES, nodes)),
        torch.randint(NODE_TYPES, (graph.nodes,)),
        torch.cat([graph.edge_index, clues], 1),
        F.pad(graph.edge_type + 1, (0, len(marked))),
        answers,
    )


def main(steps: int = 30, questions: int = 4, nodes: int = 200, dim: int = 100) -> None:
    torch.manual_seed(0)
    original = Reader(dim)
    fused = amgn_kernels.fuse(copy.deepcopy(original))  # The one line to add.

    models = {"original": original, "fused": fused}
    optimizers = {name: torch.optim.SGD(model.parameters(), lr=0.01) for name, model in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    losses: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(steps):
        batch = random_batch(questions, nodes)
        for name, model in models.items():
            start = time.perf_counter()
            loss = F.cross_entropy(model(batch), batch.answers)
            optimizers[name].zero_grad()
            loss.backward()
            optimizers[name].step()
            seconds[name].append(time.perf_counter() - start)
            losses[name].append(loss.item())

    print(amgn_kernels.fusion_report(fused), end="\n\n")
    medians = {name: statistics.median(taken) for name, taken in seconds.items()}
    for name in models:
        first, last = statistics.mean(losses[name][:5]), statistics.mean(losses[name][-5:])
        print(
            f"{name}: loss {first:.4f} at first and {last:.4f} at last, {1e3 * medians[name]:.0f} ms per step"
        )
    batch = random_batch(4 * questions, nodes)
    with torch.no_grad():
        theirs, ours = (model.eval()(batch) for model in models.values())
    print(f"same answer to new questions: {int((theirs.argmax(1) == ours.argmax(1)).sum())} of {len(ours)}")
    print(f"largest difference in outputs: {(theirs - ours).abs().max().item():.1e}")
    print(f"speed-up of the whole step: {medians['original'] / medians['fused']:.1f}x")


if __name__ == "__main__":
    main()

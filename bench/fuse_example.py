"""Fuse a small PyG model, train both forms alike, and compare: `python -m bench.fuse_example`."""

import copy
import logging
import statistics
import time

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GATConv, RGATConv

import amgn_kernels


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.typed = RGATConv(32, 16, num_relations=3, heads=4)
        self.plain = GATConv(64, 16, heads=4)
        self.head = nn.Linear(64, 2)

    def forward(self, graphs: Batch) -> Tensor:
        x = self.typed(graphs.x, graphs.edge_index, graphs.edge_type).relu()
        return self.head(self.plain(x, graphs.edge_index).relu())


def random_graph(nodes: int = 50) -> Data:
    """A node's label is the sign of its neighbours' summed first feature."""
    x, linked = torch.randn(nodes, 32), torch.rand(nodes, nodes) < 0.12
    edge_index = linked.nonzero().T
    labels = (linked.T.float() @ x[:, 0] > 0).long()
    return Data(x=x, edge_index=edge_index, edge_type=torch.randint(3, edge_index.shape[1:]), y=labels)


def main(steps: int = 30) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.manual_seed(0)
    graphs = Batch.from_data_list([random_graph() for _ in range(32)])
    original = Model()
    fused = amgn_kernels.fuse(copy.deepcopy(original))  # The one line to add.

    models = {"original": original, "fused": fused}
    optimizers = {name: torch.optim.SGD(model.parameters(), lr=0.5) for name, model in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    losses = {}
    for _ in range(steps):
        for name, model in models.items():
            start = time.perf_counter()
            losses[name] = nn.functional.cross_entropy(model(graphs), graphs.y)
            optimizers[name].zero_grad()
            losses[name].backward()
            optimizers[name].step()
            seconds[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(taken) for name, taken in seconds.items()}
    for name in models:
        print(
            f"{name}: loss {losses[name].item():.6f} after {steps} steps, {1e3 * medians[name]:.1f} ms a step"
        )
    print(f"largest difference in outputs: {(original(graphs) - fused(graphs)).abs().max().item():.1e}")
    print(f"speed-up: {medians['original'] / medians['fused']:.1f}x")


if __name__ == "__main__":
    main()

"""Graphs to benchmark on: generated like HotpotQA's, filled at random, or saved."""

import random
from pathlib import Path

import torch
from torch import Tensor

from amgn_kernels.layers.packing import pack_masks

PAPER_NODES = 110
GROUPS = ((0, 1), (2, 3), (4, 5))  # Entity to entity, entity to sentence, and sentence to sentence.

# Fitted to HotpotQA's graphs, which average 41 entities, 11 sentences and 360 links.
_SENTENCES, _SENTENCE_SPREAD = 11.0, 3.4
_ENTITIES_PER_SENTENCE, _CLUMPING = 3.75, 4.6
_REPEATED_NAME = 0.19
_PARAGRAPHS = 3


def _generate_one(rng: random.Random, nodes: int) -> Tensor:
    scale, slots = nodes / PAPER_NODES, round(nodes * 3 / 11)
    count = min(max(round(scale * rng.gauss(_SENTENCES, _SENTENCE_SPREAD)), 2), slots)
    rates = [rng.gammavariate(_CLUMPING, _ENTITIES_PER_SENTENCE / _CLUMPING) for _ in range(count)]
    sizes = torch.poisson(torch.tensor(rates), torch.Generator().manual_seed(rng.getrandbits(32)))
    sentence = torch.arange(count)
    home = sentence.repeat_interleave(sizes.long())[: nodes - slots]
    names: list[int] = []
    for entity in range(len(home)):
        names.append(rng.choice(names) if names and rng.random() < _REPEATED_NAME else entity)
    paragraph = sentence * max(1, round(scale * _PARAGRAPHS)) // count

    same, belongs = torch.tensor(names)[:, None] == torch.tensor(names), home[:, None] == sentence
    mentioned = same.float() @ belongs.float()
    e, s = slice(len(home)), slice(nodes - slots, nodes - slots + count)
    masks = torch.zeros(6, nodes, nodes, dtype=torch.bool)
    masks[0, e, e], masks[1, e, e] = home[:, None] == home, same
    masks[2, e, s], masks[3, e, s] = belongs, (mentioned > 0) & ~belongs
    masks[4, s, s] = (paragraph[:, None] == paragraph) & (sentence[:, None] - sentence == 1)
    masks[5, s, s] = belongs.float().T @ mentioned > 0
    return pack_masks((masks | masks.mT)[None])[0].fill_diagonal_(0)


def generate(count: int, nodes: int = PAPER_NODES, seed: int = 0) -> Tensor:
    """(count, nodes, nodes) uint8 in the paper's six relations, as densely linked as real graphs."""
    rng = random.Random(seed)
    return torch.stack([_generate_one(rng, nodes) for _ in range(count)])


def fill(count: int, nodes: int, density: float, seed: int = 0) -> Tensor:
    """(count, nodes, nodes) uint8 in which each relation links this share of all pairs."""
    generator = torch.Generator().manual_seed(seed)
    edges = torch.zeros(count, nodes, nodes, dtype=torch.uint8)
    for bit in range(6):
        edges |= (torch.rand(edges.shape, generator=generator) < density).to(torch.uint8) << bit
    return edges


def load(path: Path, limit: int = 1024) -> Tensor:
    """(B, N, N) uint8 from an .npy file, or an .npz file's `edges`. This alone needs NumPy."""
    import numpy as np

    saved = np.load(path)
    edges = saved if isinstance(saved, np.ndarray) else saved.get("edges")
    square = edges is not None and edges.ndim == 3 and edges.shape[1] == edges.shape[2]
    if not (square and edges.dtype == np.uint8 and edges.any()):
        raise ValueError(f"{path} must hold `edges`, a uint8 bitmask of shape (B, N, N) with some bits set")
    return torch.from_numpy(edges[:limit])

"""Graphs to benchmark on: generated like the real ones, saved, or built from a HotpotQA file."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from amgn.config import GraphConfig
from amgn.graph.build import Entity, build_edges

PAPER_NODES = 110
GROUPS = ((0, 1), (2, 3), (4, 5))  # ee, es, ss

# Fitted to HotpotQA's graphs, which average 41 entities, 11 sentences and 360 links.
_SENTENCES, _SENTENCE_SPREAD = 11.0, 3.4
_ENTITIES_A_SENTENCE, _CLUMPING = 3.75, 4.6
_REPEATED_NAME = 0.19
_SENTENCES_A_PARAGRAPH = 11 / 3


def _generate_one(rng: np.random.Generator, config: GraphConfig) -> np.ndarray:
    scale = config.max_nodes / PAPER_NODES
    count = int(np.clip(round(scale * rng.normal(_SENTENCES, _SENTENCE_SPREAD)), 2, config.max_sentences))
    sizes = rng.negative_binomial(_CLUMPING, _CLUMPING / (_CLUMPING + _ENTITIES_A_SENTENCE), count)
    entities: list[Entity] = []
    for sentence in np.repeat(np.arange(count), sizes)[: config.max_entities]:
        repeated = entities and rng.random() < _REPEATED_NAME
        name = entities[rng.integers(len(entities))].text if repeated else f"n{len(entities)}"
        entities.append(Entity(name, int(sentence)))
    paragraphs = np.arange(count) * max(1, round(scale * _SENTENCES / _SENTENCES_A_PARAGRAPH)) // count
    return build_edges(entities, paragraphs.tolist(), [], config)


def generate(count: int, nodes: int = PAPER_NODES, seed: int = 0) -> Tensor:
    """(count, nodes, nodes) uint8, with as many links a node as the real graphs have."""
    sentences = round(nodes * 3 / 11)
    config = GraphConfig(max_entities=nodes - sentences, max_sentences=sentences)
    rng = np.random.default_rng(seed)
    return torch.from_numpy(np.stack([_generate_one(rng, config) for _ in range(count)]))


def fill(count: int, nodes: int, density: float, seed: int = 0) -> Tensor:
    """(count, nodes, nodes) uint8 in which each relation links this share of all pairs."""
    generator = torch.Generator().manual_seed(seed)
    edges = torch.zeros(count, nodes, nodes, dtype=torch.uint8)
    for bit in range(6):
        edges |= (torch.rand(edges.shape, generator=generator) < density).to(torch.uint8) << bit
    return edges


def load(path: Path, limit: int = 1024) -> Tensor:
    """(B, N, N) uint8 from an .npy file, an .npz file's `edges`, or HotpotQA questions."""
    if path.suffix not in (".npy", ".npz"):
        return _from_questions(path, limit)
    saved = np.load(path)
    edges = saved.get("edges") if path.suffix == ".npz" else saved
    if edges is None or edges.dtype != np.uint8 or edges.ndim != 3 or edges.shape[1] != edges.shape[2]:
        raise ValueError(f"{path} must hold `edges`, a uint8 bitmask of shape (B, N, N)")
    return torch.from_numpy(edges[:limit])


def _from_questions(path: Path, limit: int) -> Tensor:
    """The gold paragraphs and one distractor of each question, with rule mentions."""
    from amgn.data.batch import collate
    from amgn.data.featurize import Featurizer
    from amgn.data.files import read
    from amgn.data.records import parse_labelled
    from amgn.nn.encoder import load_tokenizer

    config = GraphConfig(mentions="rules")
    featurize = Featurizer(load_tokenizer("FacebookAI/roberta-base").backend_tokenizer, 512, config)
    rows = [featurize(e, (e.gold() + e.distractors())[:3]) for e in read(path, parse_labelled, limit=limit)]
    return collate(rows, config, torch.device("cpu")).edges

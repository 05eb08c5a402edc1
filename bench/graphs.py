"""The graphs that `--graphs` names: saved ones, or those of a HotpotQA file."""

from pathlib import Path

import torch
from torch import Tensor

from amgn_kernels.bench import graphs


def load(path: Path, limit: int = 1024) -> Tensor:
    """(B, N, N) uint8 from an .npy file, an .npz file's `edges`, or HotpotQA questions."""
    return (graphs.load if path.suffix in (".npy", ".npz") else _from_questions)(path, limit)


def _from_questions(path: Path, limit: int) -> Tensor:
    """The gold paragraphs and one distractor of each question, with rule mentions."""
    from amgn.config import GraphConfig
    from amgn.data.files import read
    from amgn.data.records import parse_labelled
    from amgn.features.batch import collate
    from amgn.features.featurize import Featurizer
    from amgn.nn.encoder import load_tokenizer

    config = GraphConfig(mentions="rules")
    featurize = Featurizer(load_tokenizer("FacebookAI/roberta-base").backend_tokenizer, 512, config)
    rows = [featurize(e, (e.gold() + e.distractors())[:3]) for e in read(path, parse_labelled, limit=limit)]
    batch = collate(rows, config, torch.device("cpu"))
    # The kernels are timed at the paper's shape, of 80 entities and then 30 sentences.
    at = torch.arange(batch.spans.shape[1])
    at[batch.slots["sentence"]] += config.max_entities - batch.slots["sentence"].start
    edges = torch.zeros(len(rows), config.max_nodes, config.max_nodes, dtype=torch.uint8)
    edges[:, at[:, None], at] = batch.edges[0]
    return edges

"""Readers with random weights and batches with random tokens, so that timing needs no download."""

import numpy as np
from transformers import RobertaConfig

from amgn.config import GraphConfig
from amgn.features.features import Features
from amgn_kernels.bench.graphs import generate

# Hidden size and layers of each recipe's reader.
SHAPES = {"paper": (1024, 24), "small": (768, 6), "tiny": (64, 2)}
VOCABULARY = 50265


def architecture(recipe: str) -> RobertaConfig:
    hidden, layers = SHAPES[recipe]
    return RobertaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        intermediate_size=4 * hidden,
        max_position_embeddings=514,
        type_vocab_size=1,
        attention_probs_dropout_prob=0.0 if recipe == "small" else 0.1,
    )


def features(count: int, lengths: int | np.ndarray) -> list[Features]:
    """Questions of so many tokens, each or all, on generated graphs."""
    rng, first_sentence = np.random.default_rng(0), GraphConfig().max_entities
    rows: list[Features] = []
    for padded in generate(count).numpy():
        linked = np.flatnonzero(padded.any(1))
        entities, sentences = (
            int((linked < first_sentence).sum()),
            max(1, int((linked >= first_sentence).sum())),
        )
        real = [*range(entities), *range(first_sentence, first_sentence + sentences)]
        edges = padded[np.ix_(real, real)]
        length = int(np.broadcast_to(lengths, count)[len(rows)])
        question = length // 16
        bounds = np.linspace(question, length, sentences + 1).astype(int).tolist()
        starts = rng.integers(question, length - 3, entities)
        answer = int(rng.integers(question, length - 1))
        rows.append(
            Features(
                input_ids=rng.integers(3, VOCABULARY, length).tolist(),
                type_ids=[0] * length,
                question=[0, question],
                token_paragraph=[-1] * question + [0] * (length - question),
                char_start=[],
                char_end=[],
                entity_start=starts.tolist(),
                entity_end=(starts + 3).tolist(),
                sentence_start=bounds[:-1],
                sentence_end=bounds[1:],
                sentence_index=list(range(sentences)),
                edge_cells=np.flatnonzero(edges).tolist(),
                edge_bits=edges[edges != 0].tolist(),
                dropped=[],
                support=(rng.random(sentences) < 0.25).astype(int).tolist(),
                answer=[0, answer, answer + 1],
            )
        )
    return rows

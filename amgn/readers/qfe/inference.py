"""Beam search over the extractor's sequences."""

from typing import NamedTuple

import torch
from torch import Tensor

from amgn.readers.base import finite
from amgn.readers.qfe.extractor import Extractor, Memory


class Extraction(NamedTuple):
    sentences: tuple[int, ...] = ()  # In the order taken.
    log_prob: float = 0.0
    steps: tuple[Tensor, ...] = ()  # Each one's probabilities (S + 1,), the end last.


def search(extractor: Extractor, memory: Memory, width: int) -> list[Extraction]:
    """The sequences that ended within the beam, the best by mean log-probability first.

    `memory` is one question's, with B = 1 and no padding.
    """
    end = memory.real.shape[1]
    beam, states, ended = [Extraction()], extractor.start(memory), list[Extraction]()
    while beam:
        taken = torch.zeros(len(beam), end, dtype=torch.bool)
        for b, sequence in enumerate(beam):
            taken[b, list(sequence.sentences)] = True
        (log_probs,) = finite(extractor.point(memory, states, taken.to(states.device))[0])
        totals = log_probs + torch.tensor([sequence.log_prob for sequence in beam])[:, None]
        options = len(beam) * (end - len(beam[0].sentences) + bool(beam[0].sentences))
        best = totals.flatten().argsort(descending=True, stable=True)[: min(width - len(ended), options)]
        grown, parents = [], []
        for b, choice in (divmod(index, end + 1) for index in best.tolist()):
            before = beam[b]
            after = Extraction(
                before.sentences, float(totals[b, choice]), (*before.steps, log_probs[b].exp())
            )
            if choice == end:
                ended.append(after)
            else:
                grown.append(after._replace(sentences=(*before.sentences, choice)))
                parents.append(b)
        beam = grown
        states = extractor.advance(states[parents], memory.sentences[0, [s.sentences[-1] for s in beam]])
    return sorted(ended, key=lambda sequence: -sequence.log_prob / len(sequence.steps))


def inclusion(sequences: list[Extraction], count: int) -> list[float]:
    """The probability that each of `count` sentences is taken, among these sequences."""
    probs = torch.tensor([sequence.log_prob for sequence in sequences]).softmax(0).tolist()
    return [
        min(sum(p for p, sequence in zip(probs, sequences, strict=True) if s in sequence.sentences), 1.0)
        for s in range(count)
    ]

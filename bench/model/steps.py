"""The batches and the two loops that the benchmarks of a training step share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from amgn.features.batch import Batch, collate
from amgn.readers.amgn.model import AMGNReader
from amgn_kernels.bench.timing import DEVICE, Run
from amgn_train.data.batches import epoch_batches
from amgn_train.data.loading import to_device
from amgn_train.engines.base import autocast
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe
from amgn_train.trainer import Stage, Trainer
from bench.model import synthetic

# RoBERTa's tokens in a question with its gold paragraphs and a distractor, over 1,254 of HotpotQA's.
_DECILES = (116, 230, 264, 292, 316, 342, 368, 399, 428, 481, 512)


class Steps:
    """So many of a recipe's batches, with HotpotQA's spread of lengths. They are grouped by length."""

    def __init__(self, recipe: Recipe, count: int, *, short: bool) -> None:
        self._recipe, size = recipe, recipe.reader_training.batch_size
        quantiles = (np.arange(size * count) + 0.5) / (size * count)
        self.lengths = np.interp(quantiles, np.linspace(0, 1, 11), _DECILES).astype(int) // (
            4 if short else 1
        )
        self.rows = synthetic.features(len(self.lengths), self.lengths)
        self._groups = epoch_batches(self.lengths, size, seed=0, epoch=0)

    def _load(self, indices: Sequence[int]) -> Batch:
        return collate([self.rows[i] for i in indices], self._recipe.graph, torch.device("cpu"))

    def trainer(self, reader: AMGNReader, recipe: Recipe, ranks: Ranks) -> Trainer:
        return Trainer(
            Stage("reader", reader, recipe.reader_training, self.lengths, self._load), recipe, ranks
        )

    def ours(self, trainer: Trainer, rate: float = 0.0) -> Run:
        """Every step, on batches that are already built."""
        loaded = [trainer.load(group) for group in self._groups]

        def run() -> None:
            for number, passes in enumerate(loaded):
                trainer.step(number, passes, rate)
            trainer.read_steps()

        return run

    def plain(self, reader: AMGNReader) -> Run:
        """The same as one would write it by hand: whole batches under autocast, and the fused AdamW."""
        optimizer = torch.optim.AdamW(reader.to(DEVICE).train().parameters(), lr=0.0, fused=True)
        batches = [self._load(group.tolist()) for group in self._groups]

        def run() -> None:
            for batch in batches:
                inputs = to_device(batch, DEVICE)
                with autocast(DEVICE, self._recipe.precision):
                    output = reader(inputs)
                loss = reader.loss(output, inputs).mean()
                loss.backward()
                nn.utils.clip_grad_norm_(reader.parameters(), self._recipe.max_grad_norm, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
                loss.item()

        return run

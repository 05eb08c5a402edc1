"""The reader's two parts: the core first, then the scorer, on how the core does with unseen questions."""

from collections.abc import Sequence
from dataclasses import replace

from tokenizers import Tokenizer
from torch import nn
from transformers import PreTrainedConfig

from amgn.config import GraphConfig
from amgn.data.example import Example
from amgn.data.metrics import score_question
from amgn.features.tokens import PairEncoder
from amgn.readers.base import Answerer, DatasetSpec, Reader
from amgn.readers.decomprc.config import DecompRCConfig
from amgn.readers.decomprc.core import Core
from amgn.readers.decomprc.data import CoreRow, collate_rows, pointer_row, reading_rows
from amgn.readers.decomprc.inference import Decomposer, DecompRCAnswerer
from amgn.readers.decomprc.labels import PACKAGED, read_decompositions
from amgn.readers.decomprc.routes import Ask
from amgn.readers.decomprc.scorer import RouteRow, Scorer, collate_routes
from amgn.utils.checksums import digest_files

# It is tiny and starts from nothing, so an encoder's schedule would not move it.
_SCORER_SCHEDULE = {"epochs": 15, "batch_size": 32, "learning_rate": 0.02, "head_learning_rate": None}
_BATCH_SIZE = 2  # One question's paragraphs differ too much in length for more to pay.


class DecompRCReader(Reader):
    config_type = DecompRCConfig
    parts = ("core", "scorer")

    def __init__(
        self, config: DecompRCConfig, graph: GraphConfig, architecture: PreTrainedConfig, *, pretrained: bool
    ) -> None:
        super().__init__(config, graph, architecture, pretrained=pretrained)
        self.core, self.scorer = Core(config, architecture, pretrained), Scorer()

    @classmethod
    def check_training_files(cls, config: DecompRCConfig) -> str:
        read_decompositions(config.decompositions)
        return digest_files([config.decompositions or PACKAGED])

    def pretrained(self) -> list[nn.Module]:
        return self.core.pretrained()

    def dataset_spec(self, part: str, tokenizer: Tokenizer) -> DatasetSpec:
        config, encode = self.config, PairEncoder(tokenizer, self.config.max_length)
        labels = read_decompositions(config.decompositions)

        def held_out(position: int) -> bool:
            return position % config.held_out_every == 1

        def core_rows(example: Example, position: int, chosen: Sequence[int]) -> list[CoreRow]:
            rows = [] if held_out(position) else list(reading_rows(encode, example, chosen))
            if position == 0:  # The labels belong to no question, so they go in with the first.
                rows += [pointer_row(encode, label) for label in labels] * config.decomposition_repeats
            return rows

        def scorer_rows(example: Example, position: int, chosen: Sequence[int]) -> list[RouteRow]:
            if not held_out(position) or not example.labels:
                return []
            ask = Ask(example, example.question, chosen)
            (attempts,) = Decomposer(self.core, encode, config).attempts([ask], _BATCH_SIZE)
            scores = (score_question(example.labels, a.outcome.answer.text, None)["f1"] for a in attempts)
            return [replace(a.row, f1=round(100 * f1)) for a, f1 in zip(attempts, scores, strict=True)]

        settings = [config.model_dump(mode="json"), labels]
        if part == "core":
            return DatasetSpec(CoreRow, core_rows, collate_rows, settings)
        return DatasetSpec(RouteRow, scorer_rows, collate_routes, settings, _SCORER_SCHEDULE)

    def answerer(self, tokenizer: Tokenizer) -> Answerer:
        encode = PairEncoder(tokenizer, self.config.max_length)
        return DecompRCAnswerer(Decomposer(self.core, encode, self.config), self.scorer)

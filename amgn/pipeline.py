"""Question and paragraphs in, prediction out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

import torch

from amgn import checkpoint
from amgn.config import ModelConfig
from amgn.data.batch import collate
from amgn.data.example import Example, parse_unlabelled
from amgn.data.features import Features
from amgn.data.featurize import Featurizer
from amgn.data.tokens import PairEncoder
from amgn.decode import Prediction, decode
from amgn.errors import UserError
from amgn.nn.encoder import load_tokenizer
from amgn.nn.output import ReaderOutput
from amgn.readers.amgn import AMGNReader
from amgn.selector import Selector

_SORTING_WINDOW = 8  # Batches that are sorted by length together.


@dataclass
class Pipeline:
    config: ModelConfig
    selector: Selector
    encode_pair: PairEncoder
    reader: AMGNReader
    featurize: Featurizer
    device: torch.device

    @classmethod
    def from_pretrained(cls, folder: str | Path, device: str | torch.device | None = None) -> Self:
        """Load the output folder of `amgn-train`, onto a GPU if there is one."""
        folder = Path(folder)
        config = checkpoint.load_config(folder)
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        selector = Selector(
            config.selector, checkpoint.load_architecture(folder / "selector"), pretrained=False
        )
        architecture = checkpoint.load_architecture(folder / "reader")
        reader = AMGNReader(config.reader, config.graph, architecture, pretrained=False)
        for name, module in (("selector", selector), ("reader", reader)):
            checkpoint.load_weights(module, folder / checkpoint.WEIGHTS, f"{name}.")
            module.to(device).eval()
        encode = PairEncoder(
            load_tokenizer(folder / "selector").backend_tokenizer, config.selector.max_length
        )
        tokenizer = load_tokenizer(folder / "reader").backend_tokenizer
        featurize = Featurizer(tokenizer, config.reader.max_length, config.graph)
        return cls(config, selector, encode, reader, featurize, device)

    def __call__(self, question: str, paragraphs: Sequence[tuple[str, Sequence[str]]]) -> Prediction:
        """Answer from (title, sentences) pairs."""
        return next(self.predict([parse_unlabelled("0", {"question": question, "context": paragraphs})]))

    def predict(
        self, examples: Iterable[Example], batch_size: int = 8, advance: Callable[[int], object] | None = None
    ) -> Iterator[Prediction]:
        """One prediction an example, in order. `advance` is told how many more have been finished."""
        stream = (replace(example, labels=None) for example in examples)
        while window := list(islice(stream, batch_size * _SORTING_WINDOW)):
            features = list(map(self.featurize, window, self.select(window)))
            order = sorted(range(len(window)), key=lambda i: len(features[i].input_ids))
            outputs: dict[int, ReaderOutput] = {}
            for first in range(0, len(order), batch_size):
                indices = order[first : first + batch_size]
                outputs.update(zip(indices, self.read([features[i] for i in indices]), strict=True))
            if advance:
                advance(len(window))
            for i, example in enumerate(window):
                yield decode(example, features[i], outputs[i], self.config.reader)

    def select(self, examples: Sequence[Example]) -> list[list[int]]:
        """The indices of each example's top paragraphs, best first."""
        ranked = self.selector.rank(self.encode_pair, examples, [example.readable() for example in examples])
        return [indices[: self.config.selector.top_k] for indices in ranked]

    @torch.inference_mode()
    def read(self, features: Sequence[Features]) -> list[ReaderOutput]:
        """Each question's logits, on the CPU."""
        logits = [tensor.cpu() for tensor in self.reader(collate(features, self.config.graph, self.device))]
        if not all(tensor.isfinite().all() for tensor in logits):
            raise UserError("the model gives scores that are not finite; its weights are damaged")
        return [ReaderOutput(*row) for row in zip(*logits, strict=True)]

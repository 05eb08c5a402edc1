"""Question and paragraphs in, prediction out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

import torch

from amgn import chain, checkpoint
from amgn.config import ModelConfig
from amgn.data.batch import collate
from amgn.data.example import Example
from amgn.data.features import Features
from amgn.data.featurize import Featurizer
from amgn.data.nodes import Nodes
from amgn.data.records import parse_unlabelled
from amgn.data.tokens import PairEncoder
from amgn.decode import decode
from amgn.documents import Collection
from amgn.errors import UserError
from amgn.explain import Explanation
from amgn.locate import locate
from amgn.nn.adapters import merge_adapters
from amgn.nn.encoder import load_tokenizer
from amgn.nn.output import Attention, ReaderOutput
from amgn.nn.precision import lower, resolve
from amgn.prediction import Prediction
from amgn.readers.amgn import AMGNReader
from amgn.selectors import SELECTORS, Selection, Selector

Paragraphs = Sequence[tuple[str, Sequence[str]]]
Documents = Collection | str | Path | Iterable[str | Path]

_SORTING_WINDOW = 8  # Batches that are sorted by length together.
_WINDOW_PARAGRAPHS = 1_000  # The selector holds a reading of each, so a window ends early at this many.


@dataclass
class Pipeline:
    config: ModelConfig
    selector: Selector
    encode_pair: PairEncoder
    reader: AMGNReader
    featurize: Featurizer
    device: torch.device
    precisions: tuple[str, ...] = ("fp32", "fp32")  # Of the selector's encoder and the reader's.

    @classmethod
    def from_pretrained(
        cls,
        folder: str | Path | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
    ) -> Self:
        """Load the output of `amgn-train` from a folder or the hub, or else the starter model.

        It goes onto a GPU if there is one. `precision` is the encoders': auto, fp32, bf16, fp16 or int8.
        """
        folder = locate(folder)
        config = checkpoint.load_config(folder)
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        precisions = tuple(resolve(precision, part, device) for part in (config.selector, config.reader))
        selector = SELECTORS[config.selector.kind](
            config.selector, checkpoint.load_architecture(folder / "selector"), pretrained=False
        )
        architecture = checkpoint.load_architecture(folder / "reader")
        reader = AMGNReader(config.reader, config.graph, architecture, pretrained=False)
        for name, module, arithmetic in zip(
            ("selector", "reader"), (selector, reader), precisions, strict=True
        ):
            checkpoint.load_weights(module, folder / checkpoint.WEIGHTS, f"{name}.")
            merge_adapters(module)
            lower(module.to(device).eval().pretrained()[0], arithmetic)
        encode = PairEncoder(
            load_tokenizer(folder / "selector").backend_tokenizer, config.selector.max_length
        )
        tokenizer = load_tokenizer(folder / "reader").backend_tokenizer
        featurize = Featurizer(tokenizer, config.reader.max_length, config.graph)
        return cls(config, selector, encode, reader, featurize, device, precisions)

    def __call__(self, question: str, paragraphs: Paragraphs) -> Prediction:
        """Answer from (title, sentences) pairs."""
        return self.batch([(question, paragraphs)])[0]

    def batch(self, questions: Iterable[tuple[str, Paragraphs]], batch_size: int = 8) -> list[Prediction]:
        """Answer each (question, paragraphs)."""
        records = ({"question": question, "context": paragraphs} for question, paragraphs in questions)
        return list(self.predict((parse_unlabelled(str(i), r) for i, r in enumerate(records)), batch_size))

    def ask(self, question: str, documents: Documents) -> Prediction:
        """Answer from text and Markdown files, folders of them, or a `Collection`."""
        return self.ask_batch([question], documents)[0]

    def ask_batch(
        self, questions: Iterable[str], documents: Documents, batch_size: int = 8
    ) -> list[Prediction]:
        if isinstance(questions, str):
            raise UserError("ask_batch takes a list of questions. For one, call ask.")
        collection = documents if isinstance(documents, Collection) else Collection.read(documents)
        return list(
            self.predict((collection.example(q, str(i)) for i, q in enumerate(questions)), batch_size)
        )

    def predict(
        self, examples: Iterable[Example], batch_size: int = 8, advance: Callable[[int], object] | None = None
    ) -> Iterator[Prediction]:
        """One prediction an example, in order. `advance` is told how many more have been finished."""
        for window in windows(examples, batch_size):
            explanations = self.explain(window, batch_size=batch_size)
            if advance:
                advance(len(window))
            yield from (explanation.prediction for explanation in explanations)

    def explain(
        self, examples: Sequence[Example], selections: Sequence[Selection] | None = None, batch_size: int = 8
    ) -> list[Explanation]:
        """Predictions with all that a page shows. `selections` stand in for the selector's."""
        examples = [replace(example, labels=None) for example in examples]
        selections = selections or self.select(examples)
        features = [self.featurize(e, s.paragraphs) for e, s in zip(examples, selections, strict=True)]
        order = sorted(range(len(examples)), key=lambda i: len(features[i].input_ids))
        explanations = {}
        for first in range(0, len(order), batch_size):
            indices = order[first : first + batch_size]
            for i, (output, attention) in zip(
                indices, self.read([features[i] for i in indices]), strict=True
            ):
                example, nodes = examples[i], Nodes(examples[i], features[i])
                prediction = decode(example, features[i], output, self.config.reader, selections[i].pairs)
                prediction = replace(prediction, chain=chain.trace(example.question, nodes, attention))
                support = output.support[: len(nodes.sentences)].sigmoid().tolist()
                explanations[i] = Explanation(example, prediction, nodes, support, attention)
        return [explanations[i] for i in range(len(examples))]

    def select(self, examples: Sequence[Example]) -> list[Selection]:
        return self.selector.select(self.encode_pair, examples)

    @torch.inference_mode()
    def read(self, features: Sequence[Features]) -> list[tuple[ReaderOutput, list[Attention]]]:
        """Each question's logits, and its attention over its real nodes, on the CPU."""
        graph = self.config.graph
        attention: list[Attention] = []
        logits = [tensor.cpu() for tensor in self.reader(collate(features, graph, self.device), attention)]
        if not all(tensor.isfinite().all() for tensor in logits):
            cause = "use another precision" if "fp16" in self.precisions else "its weights are damaged"
            raise UserError(f"the model gives scores that are not finite; {cause}")
        attention = [layer._replace(weights=layer.weights.cpu()) for layer in attention]
        results = []
        for b, row in enumerate(features):
            real = [
                *range(len(row.entity_start)),
                *(graph.max_entities + s for s in range(len(row.sentence_start))),
            ]
            own = [layer._replace(weights=layer.weights[b, real][:, real]) for layer in attention]
            results.append((ReaderOutput(*(tensor[b] for tensor in logits)), own))
        return results


def windows(examples: Iterable[Example], batch_size: int) -> Iterator[list[Example]]:
    """Runs of examples that are predicted together."""
    stream = iter(examples)
    while True:
        window, paragraphs = [], 0
        for example in islice(stream, batch_size * _SORTING_WINDOW):
            window.append(example)
            if (paragraphs := paragraphs + len(example.paragraphs)) >= _WINDOW_PARAGRAPHS:
                break
        if not window:
            return
        yield window

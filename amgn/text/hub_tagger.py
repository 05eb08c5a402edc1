"""A Hugging Face model that tags entities, run in batches on whichever device holds it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from tokenizers import Encoding
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification

from amgn.text.words import Span
from amgn.utils.pretrained import load_config, load_model, load_tokenizer, without_cudnn_attention

_OVERLAP = 16  # Tokens that two windows of a long text share.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 768, 16_384  # Larger batches would leave a CPU's cache.
_MAX_KNOWN = 100_000


class HubTagger:
    """A word takes the label of its first token, and an entity is a run of words of one type."""

    def __init__(self, name: str) -> None:
        architecture, tokenizer = load_config(name), load_tokenizer(name)
        self.model = load_model(
            AutoModelForTokenClassification, name, architecture, new_head=False, newest=True
        )
        self.known: dict[str, list[Span]] = {}  # Texts that need no tagging.
        self._labels = architecture.id2label
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_padding()
        positions = getattr(architecture, "max_position_embeddings", 512)
        # Where the tokenizer states no limit, allow for families that skip the first two positions.
        window = tokenizer.model_max_length if tokenizer.model_max_length <= positions else positions - 2
        self._tokenizer.enable_truncation(window, stride=_OVERLAP)

    def __call__(self, texts: Sequence[str]) -> list[list[Span]]:
        """The character spans of each text's entities. Recent texts are not tagged again."""
        known = self.known
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            if len(known) > _MAX_KNOWN:
                known = self.known = {text: known[text] for text in texts if text in known}
            known.update(zip(new, self.tag(new), strict=True))
        return [known[text] for text in texts]

    @torch.inference_mode()
    @without_cudnn_attention()
    def tag(self, texts: Sequence[str]) -> list[list[Span]]:
        """Run the model. The longest spans come first, so that they win where two windows disagree."""
        windows = [
            (i, window)
            for i, encoding in enumerate(self._tokenizer.encode_batch(texts))
            for window in (encoding, *encoding.overflowing)
            if len(window)
        ]
        device, pad = self.model.device, self.model.config.pad_token_id or 0
        found: list[list[Span]] = [[] for _ in texts]
        for batch in _batches(windows, _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS):
            ids = pad_sequence([torch.tensor(window.ids) for _, window in batch], True, -1).to(device)
            logits = self.model(input_ids=ids.masked_fill(ids < 0, pad), attention_mask=(ids >= 0).long())[0]
            for (i, window), labels in zip(batch, logits.argmax(-1).tolist(), strict=True):
                found[i] += _entities(window, (self._labels[label] for label in labels))
        return [sorted(spans, key=lambda span: (span[0] - span[1], span)) for spans in found]


def _batches(windows: list[tuple[int, Encoding]], tokens: int) -> Iterator[list[tuple[int, Encoding]]]:
    """Windows of similar length, up to so many tokens with their padding."""
    batch: list[Any] = []
    for item in sorted(windows, key=lambda item: len(item[1])):
        # Few texts differ more in length, and then a second batch costs less than the padding.
        padding = len(batch) * len(item[1]) - sum(len(window) for _, window in batch)
        if batch and ((len(batch) + 1) * len(item[1]) > tokens or padding > tokens // 12):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def _entities(window: Encoding, labels: Iterable[str]) -> list[Span]:
    spans: list[Span] = []
    last_word, kind = None, "O"
    for word, (start, end), label in zip(window.word_ids, window.offsets, labels, strict=False):
        if word is None:
            continue
        if word != last_word:
            before, kind = kind, label[2:] if label.startswith(("B-", "I-")) else label
            if kind != "O" and (kind != before or label.startswith("B-")):
                spans.append((start, end))
        if kind != "O":
            spans[-1] = (spans[-1][0], end)
        last_word = word
    return spans

"""One run: the selector, then the reader, then the saved model and its dev scores."""

import gc
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from amgn import checkpoint
from amgn.atomic import write_text
from amgn.config import SCRATCH, EncoderConfig
from amgn.data.batch import collate
from amgn.data.dropped import report_dropped
from amgn.data.gold import shared_convention
from amgn.data.tokens import PairEncoder
from amgn.errors import UserError
from amgn.graph.mentions import MentionFinder
from amgn.locate import digest_files
from amgn.nn import encoder
from amgn.nn.adapters import merge_adapters, saved_state
from amgn.readers.amgn import AMGNReader
from amgn.selectors import SELECTORS, Selector
from amgn_kernels import backend_for
from amgn_train import inference
from amgn_train.checkpoints import Checkpoints
from amgn_train.engine import DTYPES
from amgn_train.folder import RunFolder
from amgn_train.loop import Stage, fit
from amgn_train.optimizers import optimizer_class
from amgn_train.prepare import Preparation, Questions
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe

_PARTS = ("selector", "reader")


def run(recipe: Recipe, out: Path, limit: int | None, ranks: Ranks) -> dict[str, Any] | None:
    """Train, or carry on training, into `out`. Returns the dev scores if the recipe has dev data."""
    if recipe.train is None:
        raise UserError("this recipe names no training data: pass --train")
    # Everything that can be refused is refused before the first download.
    optimizer_class(recipe, ranks.device)
    if recipe.wants_deepspeed:
        from amgn_train.zero import check_settings

        check_settings(recipe)
    if recipe.selector_from:
        recipe = recipe.model_copy(update={"selector": checkpoint.load_config(recipe.selector_from).selector})

    questions = Questions(str(recipe.train), limit, unique_ids=False)
    dev = Questions(recipe.dev, limit, unique_ids=True) if recipe.dev else None
    if not questions.most_gold:
        raise UserError(f"{recipe.train}: no supporting fact names a paragraph of its question")
    if questions.most_gold > min(
        recipe.selector.top_k, recipe.reader.cited_paragraphs or recipe.selector.top_k
    ):
        ranks.say(
            f"note: questions need up to {questions.most_gold} paragraphs, more than this model will read or "
            "cite. Raise selector.top_k and unset reader.cited_paragraphs, as the recipe starter-wide does."
        )
    convention = shared_convention(dev.conventions, str(recipe.dev)) if dev else "hotpotqa"
    folder = RunFolder(out, {**recipe.identity(), "training_data": questions.digest}, Recipe().identity())
    folder.check()

    with ExitStack() as stack:
        finished = all(ranks.gather(folder.finished))
        if ranks.first:
            encoders = {} if finished else _fetch_encoders(recipe, questions, out)
            stack.enter_context(folder.claim())
            for name, parts in encoders.items():
                folder.keep_encoder(name, *parts)
        ranks.wait()
        if finished:
            ranks.say(f"{out} is already finished")
        else:
            _Training(recipe, Preparation(questions, recipe), folder, ranks).run()
        if ranks.first:
            folder.clear_work()
        if dev is None:
            return None
        submission, scores = inference.score(out, dev, convention, ranks)
        if ranks.first:
            write_text(out / "dev_predictions.json", submission.to_json())
            write_text(out / "dev_scores.json", json.dumps(scores, indent=2) + "\n")
        return scores


def _fetch_encoders(recipe: Recipe, questions: Questions, out: Path) -> dict[str, tuple[Any, Any]]:
    """The configurations and tokenizers that `out` lacks. A wrong name fails before `out` is claimed."""
    MentionFinder(recipe.graph.mentions)
    found = {}
    for name in _PARTS:
        if (out / name).exists():
            continue
        config: EncoderConfig = getattr(recipe, name)
        if name == "selector" and recipe.selector_from:
            source = recipe.selector_from / name
            found[name] = checkpoint.load_architecture(source), encoder.load_tokenizer(source)
        elif config.encoder == SCRATCH:
            texts = (t for e in questions for t in (e.question, *(p.layout()[0] for p in e.paragraphs)))
            architecture, tokenizer = found[name] = (
                encoder.load_architecture(config),
                encoder.scratch_tokenizer(texts),
            )
            architecture.vocab_size = len(tokenizer)
        else:
            found[name] = encoder.load_architecture(config), encoder.load_tokenizer(config.encoder)
    return found


class _Training:
    def __init__(self, recipe: Recipe, preparation: Preparation, folder: RunFolder, ranks: Ranks) -> None:
        self.recipe, self.preparation, self.folder, self.ranks = recipe, preparation, folder, ranks
        self.tokenizers = {n: encoder.load_tokenizer(folder.path / n).backend_tokenizer for n in _PARTS}
        self.selector_file = folder.work / "selector.safetensors"

    def run(self) -> None:
        if all(self.ranks.gather(self.selector_file.exists())):
            self.ranks.say("selector: already finished")
        else:
            weights = self._train_selector()
            if self.ranks.first:
                checkpoint.save_tensors(self.selector_file, weights)
            del weights
            self.ranks.wait()
        weights = self._train_reader(self._choose_paragraphs())
        if self.ranks.first:
            checkpoint.save_model(self.folder.path, self.recipe, load_file(self.selector_file) | weights)
        self.ranks.wait()
        self.ranks.say(f"saved the model in {self.folder.path}")

    def _fit(self, stage: Stage) -> dict[str, torch.Tensor]:
        gc.collect()  # An earlier stage's engine is held by reference cycles, with all its memory.
        checkpoints, logs = Checkpoints(self.folder.work / stage.name), self.folder.path / "logs" / stage.name
        weights = fit(stage, self.recipe, self.ranks, checkpoints, logs)
        return {f"{stage.name}.{name}": value for name, value in weights.items()}

    def _selector(self, weights: Path | None) -> Selector:
        torch.manual_seed(self.recipe.seed)
        architecture = checkpoint.load_architecture(self.folder.path / "selector")
        selector = SELECTORS[self.recipe.selector.kind](
            self.recipe.selector, architecture, pretrained=weights is None
        )
        if weights:
            checkpoint.load_weights(selector, weights, "selector.")
        return selector

    def _train_selector(self) -> dict[str, torch.Tensor]:
        if self.recipe.selector_from:
            state = saved_state(self._selector(self.recipe.selector_from / checkpoint.WEIGHTS))
            return {f"selector.{name}": value.detach() for name, value in state.items()}
        pairs, selector = self.preparation.pairs(self.tokenizers["selector"]), self._selector(None)
        return self._fit(
            Stage(
                "selector",
                selector,
                self.recipe.selector_training,
                pairs.lengths(),
                lambda indices: selector.collate(pairs.take(indices), self.ranks.device),
            )
        )

    def _choose_paragraphs(self) -> list[list[int]]:
        config, tokenizer = self.recipe.selector, self.tokenizers["selector"]
        key = self.preparation.key(
            "chosen", digest_files([self.selector_file]), tokenizer.to_str(), config.model_dump()
        )
        selector = self._selector(self.selector_file).to(self.ranks.device).eval()
        merge_adapters(selector)
        encode = PairEncoder(tokenizer, config.max_length)
        return inference.choose_paragraphs(selector, encode, self.preparation, key, self.ranks)

    def _train_reader(self, chosen: list[list[int]]) -> dict[str, torch.Tensor]:
        recipe, device = self.recipe, self.ranks.device
        features = self.preparation.features(self.tokenizers["reader"], chosen)
        self.ranks.say(report_dropped(features.table["dropped"].to_pylist()))
        backend = backend_for(device, DTYPES[recipe.precision])
        self.ranks.say(f"reader: graph updates run on the {backend} backend")
        torch.manual_seed(recipe.seed)
        architecture = checkpoint.load_architecture(self.folder.path / "reader")
        return self._fit(
            Stage(
                "reader",
                AMGNReader(recipe.reader, recipe.graph, architecture, pretrained=True),
                recipe.reader_training,
                features.lengths(),
                lambda indices: collate(features.take(indices), recipe.graph, device),
            )
        )

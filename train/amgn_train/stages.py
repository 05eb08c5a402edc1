"""The stages of training: the selector, any judge, then each part of the reader, then the saved model."""

import gc
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from amgn.config import EncoderConfig
from amgn.errors import UserError
from amgn.features.dropped import report_dropped
from amgn.features.tokens import PairEncoder
from amgn.nn import encoder
from amgn.nn.lora import merge_adapters, saved_state
from amgn.nn.trainable import Trainable
from amgn.pipeline import for_prediction
from amgn.readers import reader_type
from amgn.readers.base import Reader
from amgn.readers.joint import JointReader
from amgn.readers.judge import Judge, collate_cases
from amgn.saving import checkpoint
from amgn.selectors import SELECTORS, Selector
from amgn.utils.checksums import digest_files
from amgn_kernels import backend_for
from amgn_train.best import Best, Scores
from amgn_train.checkpoints import Checkpoints, is_whole, load_verified
from amgn_train.data.borrowing import BorrowingQuestions
from amgn_train.data.prepare import Preparation
from amgn_train.data.rows import Prepared
from amgn_train.data.states import States, saved_part
from amgn_train.dev import DevSet
from amgn_train.engines.base import DTYPES
from amgn_train.folder import RunFolder
from amgn_train.loop import fit
from amgn_train.ranking import choose_paragraphs
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe
from amgn_train.trainer import Stage

_CPU = torch.device("cpu")

Weights = dict[str, torch.Tensor]


def _build_selector(recipe: Recipe, folder: Path, weights: Path | None) -> Selector:
    """With the architecture that a model's or a run's `folder` holds."""
    torch.manual_seed(recipe.seed)
    architecture = checkpoint.load_architecture(folder / "selector")
    selector = SELECTORS[recipe.selector.kind](recipe.selector, architecture, pretrained=weights is None)
    if weights:
        checkpoint.load_weights(selector, weights, "selector.")
    return selector


def _build_reader(recipe: Recipe, folder: Path) -> Reader:
    torch.manual_seed(recipe.seed)
    architecture = checkpoint.load_architecture(folder / "reader")
    reader = reader_type(recipe.reader.kind)(
        recipe.reader, recipe.graph, architecture, pretrained=recipe.init is None
    )
    if recipe.init:
        checkpoint.load_weights(reader, recipe.init / checkpoint.WEIGHTS, "reader.")
    return reader


def _as_it_is(part: str, module: Trainable) -> Weights:
    return {f"{part}.{name}": value.detach() for name, value in saved_state(module).items()}


def check_init(recipe: Recipe, model: Path) -> None:
    """Refuse changed settings that the model's weights do not fit, before any training."""
    theirs = checkpoint.load_config(model)
    if recipe.selector != theirs.selector and not recipe.selector_source:
        _build_selector(recipe, model, model / checkpoint.WEIGHTS)
    if (recipe.reader, recipe.graph) != (theirs.reader, theirs.graph):
        _build_reader(recipe, model)


class Training:
    def __init__(
        self, recipe: Recipe, preparation: Preparation, dev: DevSet | None, folder: RunFolder, ranks: Ranks
    ) -> None:
        self.recipe, self.preparation, self.folder, self.ranks = recipe, preparation, folder, ranks
        self.dev = dev
        self.tokenizers = {
            n: encoder.load_tokenizer(folder.path / n).backend_tokenizer for n in recipe.encoders
        }
        self.encode_pair = PairEncoder(self.tokenizers["selector"], recipe.selector.max_length)
        self.selector_file = folder.work / "selector.safetensors"
        self.judge_files = [folder.work / "judge.safetensors"] if recipe.judge else []
        self.candidate = folder.work / "candidate"  # Weights that are being scored.

    def run(self) -> None:
        self._once("selector", self.selector_file, self._train_selector)
        if self.recipe.judge:
            self._once("judge", self.judge_files[0], partial(self._train_judge, self.recipe.judge))
        if self.recipe.borrows:  # From here on, since the selector learns from the data's own distractors.
            questions = BorrowingQuestions(self.preparation.questions, self.recipe.selector.top_k)
            self.preparation = Preparation(questions, self.recipe, self.ranks)
        self._train_reader(self._choose_paragraphs())
        self.ranks.say(f"saved the model in {self.folder.path}")

    def _once(self, name: str, path: Path, train: Callable[[], Weights]) -> None:
        if is_whole(path, self.ranks):
            self.ranks.say(f"{name}: already finished")
            return
        weights = train()
        if self.ranks.is_main:
            checkpoint.save_tensors(path, weights)
        self.ranks.wait()

    def _fit(self, stage: Stage, score: Callable[[DevSet, Weights], Scores] | None) -> Weights:
        """`score` and the result have the weights under the names that a saved model gives them."""
        gc.collect()  # An earlier stage's engine is held by reference cycles, with all its memory.
        stage = replace(stage, schedule=stage.schedule.scaled(int(self.recipe.batch_scale)))

        def named(weights: Weights) -> Weights:
            return {f"{stage.name}.{name}": value for name, value in weights.items()}

        best, dev = None, self.dev
        if dev and score and self.recipe.keep_best:
            path = self.folder.work / f"{stage.name}-best.safetensors"
            best = Best(stage.name, path, lambda weights: score(dev, named(weights)), dev.digest, self.ranks)
        checkpoints, logs = Checkpoints(self.folder.work / stage.name), self.folder.path / "logs" / stage.name
        return named(fit(stage, self.recipe, self.ranks, checkpoints, logs, best))

    def _predicting_selector(self, weights: Path) -> Selector:
        selector = _build_selector(self.recipe, self.folder.path, weights)
        for_prediction(selector, self.ranks.device)
        return selector

    def _score_selector(self, dev: DevSet, weights: Weights) -> Scores:
        path = self.candidate / checkpoint.WEIGHTS
        if self.ranks.is_main:
            checkpoint.save_tensors(path, weights)
        self.ranks.wait()
        return dev.score_selector(self._predicting_selector(path), self.encode_pair)

    def _train_selector(self) -> Weights:
        reused = self.recipe.selector_source
        source = reused or self.recipe.init
        selector = _build_selector(self.recipe, self.folder.path, source and source / checkpoint.WEIGHTS)
        if reused or not self.preparation.questions.most_gold:
            return _as_it_is("selector", selector)
        pairs = self.preparation.pairs(self.tokenizers["selector"])
        stage = Stage(
            "selector",
            selector,
            self.recipe.selector_training,
            pairs.lengths(),
            lambda indices: selector.collate(pairs.take(indices), _CPU),
        )
        return self._fit(stage, self._score_selector if self.dev and self.dev.has_facts else None)

    def _train_judge(self, config: EncoderConfig) -> Weights:
        recipe, source, tokenizer = self.recipe, self.recipe.judge_source, self.tokenizers["judge"]
        torch.manual_seed(recipe.seed)
        architecture = checkpoint.load_architecture(self.folder.path / "judge")
        judge = Judge(config, architecture, tokenizer, pretrained=source is None)
        if source:
            checkpoint.load_weights(judge, source / checkpoint.WEIGHTS, "judge.")
        cases = self.preparation.cases(judge, tokenizer)
        if not len(cases.table):
            return _as_it_is("judge", judge)
        stage = Stage(
            "judge",
            judge,
            recipe.judge_training,
            cases.lengths(),
            lambda at: collate_cases(cases.take(at), _CPU),
        )
        return self._fit(stage, None)

    def _choose_paragraphs(self) -> list[list[int]]:
        recipe, tokenizer = self.recipe, self.tokenizers["selector"]
        settings = recipe.selector.model_dump(), recipe.data_seed, recipe.withhold, recipe.reader_yes_no
        key = self.preparation.key(
            "chosen", digest_files([self.selector_file]), tokenizer.to_str(), settings, readers=False
        )
        load = partial(self._predicting_selector, self.selector_file)
        return choose_paragraphs(load, self.encode_pair, self.preparation, recipe, key, self.ranks)

    def _save_model(self, folder: Path, earlier: Iterable[Path], weights: Weights) -> None:
        """A whole model, of the last stage's weights and those that the earlier ones left on disk."""
        if self.ranks.is_main:
            for path in (self.selector_file, *self.judge_files, *earlier):
                weights = load_verified(path) | weights
            for name in self.tokenizers if folder != self.folder.path else ():
                shutil.copytree(self.folder.path / name, folder / name, dirs_exist_ok=True)
            checkpoint.save_model(folder, self.recipe, weights)
        self.ranks.wait()

    def _train_reader(self, chosen: list[list[int]]) -> None:
        """Its parts in turn. All but the last are kept on disk, like the selector."""
        kind = reader_type(self.recipe.reader.kind)
        if kind.fused:
            backend = backend_for(self.ranks.device, DTYPES[self.recipe.precision])
            self.ranks.say(f"reader: graph updates run on the {backend} backend")
        learnt: dict[str, Path] = {}

        def score(dev: DevSet, weights: Weights) -> Scores:
            self._save_model(self.candidate, learnt.values(), weights)
            return dev.score_model(self.candidate)[1]

        # Only with its last part can a reader answer.
        for part in kind.parts[:-1]:
            path = self.folder.work / f"{_stage_name(part)}.safetensors"
            self._once(_stage_name(part), path, partial(self._train_part, part, chosen, learnt, None))
            learnt[part] = path
        weights = self._train_part(kind.parts[-1], chosen, learnt, score)
        self._save_model(self.folder.path, learnt.values(), weights)

    def _train_part(
        self,
        part: str,
        chosen: list[list[int]],
        learnt: dict[str, Path],
        score: Callable[[DevSet, Weights], Scores] | None,
    ) -> Weights:
        recipe, name, tokenizer = self.recipe, _stage_name(part), self.tokenizers["reader"]
        reader = _build_reader(recipe, self.folder.path)
        for earlier, path in learnt.items():
            module = reader.get_submodule(earlier)
            checkpoint.load_weights(module, path, f"{_stage_name(earlier)}.")
            merge_adapters(module.to(self.ranks.device).eval())

        spec = reader.dataset_spec(part, tokenizer)
        rows = self.preparation.features(spec, tokenizer, chosen, list(learnt.values()), reader.tagger)
        if not len(rows.table):
            raise UserError(f"{', '.join(recipe.train)} has too few questions to train {name}")
        if "dropped" in rows.table.column_names:
            self.ranks.say(report_dropped(rows.table["dropped"].to_pylist()))
        if recipe.frozen:
            self._store_states(reader, rows)
        model = reader.get_submodule(part)
        assert isinstance(model, Trainable)
        schedule = recipe.reader_training.model_copy(update=spec.schedule)
        stage = Stage(name, model, schedule, rows.lengths(), lambda at: spec.collate(rows.take(at), _CPU))
        return self._fit(stage, score)

    def _store_states(self, reader: Reader, rows: Prepared[Any]) -> None:
        """From here on, the reader's batches bring their states, and it has no encoder to run."""
        assert isinstance(reader, JointReader)
        reader.encoder = saved_part(reader.encoder)
        encoding = _build_reader(self.recipe, self.folder.path)
        assert isinstance(encoding, JointReader)
        for_prediction(encoding, self.ranks.device)
        reader.stored_states = States(encoding, self.preparation.cache).store(rows, self.ranks)


def _stage_name(part: str) -> str:
    """Also the prefix of the part's weights in a saved model."""
    return f"reader.{part}" if part else "reader"

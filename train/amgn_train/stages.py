"""The stages of training: the selector, any judge and each part of the reader, then the saved model."""

import gc
import shutil
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from amgn.errors import UserError
from amgn.features.features import report_dropped
from amgn.nn.component import Component
from amgn.nn.lora import merge_adapters, saved_state
from amgn.saving import checkpoint, components
from amgn.utils.checksums import digest_files
from amgn.utils.process import release_freed_memory
from amgn_kernels import backend_for
from amgn_train.best import Best, Scores
from amgn_train.checkpoints import Checkpoints, is_whole, load_verified
from amgn_train.data import choices
from amgn_train.data.borrowing import BorrowingQuestions
from amgn_train.data.prepare import Preparation
from amgn_train.data.states import States, forecast, saved_part
from amgn_train.dev import DevSet
from amgn_train.engines.base import DTYPES
from amgn_train.folder import RunFolder
from amgn_train.loop import fit
from amgn_train.ranking import choose_paragraphs
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe
from amgn_train.trainer import Stage

_CPU = torch.device("cpu")

Weights = dict[str, torch.Tensor]  # Under the names that a saved model gives them.


class _Course(NamedTuple):
    """All that differs between the training of one component and another."""

    preparation: Preparation
    choice: choices.Choice
    score: Callable[[DevSet, Weights], Scores] | None = None  # Of its last part.
    must_learn: bool = False  # Otherwise, with no rows, it stays as it began.


def _untrained(name: str, recipe: Recipe, folder: Path) -> Any:
    """A component as training finds it, with the architecture that a model's or a run's `folder` holds."""
    torch.manual_seed(recipe.seed)
    source = recipe.source(name)
    return components.build(name, recipe, folder, source and source / checkpoint.WEIGHTS)


def check_init(recipe: Recipe, model: Path) -> None:
    """Refuse changed settings that the model's weights do not fit, before any training."""
    theirs = checkpoint.load_config(model)
    for name, config in recipe.encoders.items():
        if recipe.source(name) == model and (config, recipe.graph) != (theirs.encoders[name], theirs.graph):
            _untrained(name, recipe, model)


def _stage_name(name: str, part: str) -> str:
    """Also the prefix of the part's weights in a saved model."""
    return f"{name}.{part}" if part else name


class Training:
    def __init__(
        self, recipe: Recipe, preparation: Preparation, dev: DevSet | None, folder: RunFolder, ranks: Ranks
    ) -> None:
        self.recipe, self.preparation, self.folder, self.ranks = recipe, preparation, folder, ranks
        self.dev = dev if recipe.keep_best else None
        self.candidate = folder.work / "candidate"  # Weights that are being scored.
        self.learnt: dict[str, Path] = {}  # The weights of each finished stage.

    def run(self) -> None:
        """Train what is not finished. All stages but the last are kept on disk."""
        recipe = self.recipe
        if recipe.frozen:
            hidden = checkpoint.load_architecture(self.folder.path / "reader").hidden_size
            tokens = len(self.preparation.questions) * recipe.reader.max_length
            self.ranks.say(forecast(tokens, hidden, self.preparation.cache))
        *earlier, last = (
            (name, part) for name in recipe.encoders for part in components.parts_of(name, recipe)
        )
        for name, part in earlier:
            stage = _stage_name(name, part)
            path = self.folder.work / f"{stage}.safetensors"
            if is_whole(path, self.ranks):
                self.ranks.say(f"{stage}: already finished")
            else:
                self._save(path, self._train(name, part))
            self.learnt[stage] = path
        self._save_model(self.folder.path, self._train(*last))
        self.ranks.say(f"saved the model in {self.folder.path}")

    def _train(self, name: str, part: str) -> Weights:
        recipe, ranks, stage = self.recipe, self.ranks, _stage_name(name, part)
        course = None if recipe.reuses(name) else self._course(name)
        component = _untrained(name, recipe, self.folder.path)
        model, earlier = component.get_submodule(part), self._load_earlier_parts(name, component, part)
        spec = component.dataset_spec(part, component.tokenizer)
        rows = course and course.preparation.rows(name, component, spec, course.choice, earlier)
        if not (course and rows and len(rows.table)):
            if course and course.must_learn:
                raise UserError(f"{', '.join(recipe.train)} has too few questions to train {stage}")
            return {f"{stage}.{key}": value.detach() for key, value in saved_state(model).items()}
        if "dropped" in rows.table.column_names:
            ranks.say(report_dropped(rows.table["dropped"].to_pylist()))
        if component.fused:
            backend = backend_for(ranks.device, DTYPES[recipe.precision])
            ranks.say(f"{stage}: graph updates run on the {backend} backend")
        if getattr(component.config, "frozen", False):  # Its batches bring their states from here on.
            component.encoder = saved_part(component.encoder)
            component.stored_states = States(self._predicting(name), self.preparation.cache).store(
                rows, ranks
            )

        schedule = recipe.schedule(name).model_copy(update=spec.schedule).scaled(int(recipe.batch_scale))
        work = Stage(stage, model, schedule, rows.lengths(), lambda at: spec.collate(rows.take(at), _CPU))
        return self._fit(work, course.score if part == component.parts[-1] else None)

    def _course(self, name: str) -> _Course:
        recipe = self.recipe
        if name == "selector":
            score = self._score_selector if self.dev and self.dev.has_facts else None
            return _Course(
                self.preparation, choices.gold_and_distractors(recipe.negatives, recipe.seed), score
            )
        return _Course(self.preparation, choices.gold_of_yes_or_no()) if name == "judge" else self._reading

    @cached_property
    def _reading(self) -> _Course:
        """The reader learns from the paragraphs that the finished selector would give it."""
        recipe, preparation, weights = self.recipe, self.preparation, self.learnt["selector"]
        if recipe.borrows:
            questions = BorrowingQuestions(preparation.questions, recipe.selector.top_k)
            preparation = Preparation(questions, recipe, self.ranks)
        selector = digest_files([weights, self.folder.path / "selector/tokenizer.json"])
        settings = recipe.selector.model_dump(), recipe.data_seed, recipe.withhold, recipe.reader_yes_no
        key = preparation.key("chosen", selector, settings, readers=False)
        chosen = choose_paragraphs(
            partial(self._predicting, "selector", weights), preparation, recipe, key, self.ranks
        )
        return _Course(
            preparation, choices.shuffled(chosen, recipe.data_seed), self._score_model, must_learn=True
        )

    def _load_earlier_parts(self, name: str, component: Component, part: str) -> list[Path]:
        """They may run to make this part's rows. Returns their files."""
        files = []
        for earlier in component.parts[: component.parts.index(part)]:
            module, stage = component.get_submodule(earlier), _stage_name(name, earlier)
            checkpoint.load_weights(module, self.learnt[stage], f"{stage}.")
            merge_adapters(module.to(self.ranks.device).eval())
            files.append(self.learnt[stage])
        return files

    def _fit(self, stage: Stage, score: Callable[[DevSet, Weights], Scores] | None) -> Weights:
        gc.collect()  # An earlier stage's engine is held by reference cycles, with all its memory.
        release_freed_memory()

        def named(weights: Weights) -> Weights:
            return {f"{stage.name}.{name}": value for name, value in weights.items()}

        best, dev = None, self.dev
        if dev and score:
            path = self.folder.work / f"{stage.name}-best.safetensors"
            best = Best(stage.name, path, lambda weights: score(dev, named(weights)), dev.digest, self.ranks)
        checkpoints, logs = Checkpoints(self.folder.work / stage.name), self.folder.path / "logs" / stage.name
        return named(fit(stage, self.recipe, self.ranks, checkpoints, logs, best))

    def _predicting(self, name: str, weights: Path | None = None) -> Any:
        component = components.build(name, self.recipe, self.folder.path, weights)
        components.for_prediction(component, self.ranks.device)
        return component

    def _score_selector(self, dev: DevSet, weights: Weights) -> Scores:
        self._save(self.candidate / checkpoint.WEIGHTS, weights)
        return dev.score_selector(
            self._predicting("selector", self.candidate / checkpoint.WEIGHTS), self.recipe.reader.rules
        )

    def _score_model(self, dev: DevSet, weights: Weights) -> Scores:
        self._save_model(self.candidate, weights)
        return dev.score_model(self.candidate)[1]

    def _save(self, path: Path, weights: Weights) -> None:
        if self.ranks.is_main:
            checkpoint.save_tensors(path, weights)
        self.ranks.wait()

    def _save_model(self, folder: Path, weights: Weights) -> None:
        """A whole model, of the last stage's weights and those that the earlier ones left on disk."""
        if self.ranks.is_main:
            for path in self.learnt.values():
                weights = load_verified(path) | weights
            for name in self.recipe.encoders if folder != self.folder.path else ():
                shutil.copytree(self.folder.path / name, folder / name, dirs_exist_ok=True)
            checkpoint.save_model(folder, self.recipe, weights)
        self.ranks.wait()

"""The stages of training: the selector, then each part of the reader, then the saved model."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from amgn.errors import UserError
from amgn.features.dropped import report_dropped
from amgn.features.tokens import PairEncoder
from amgn.nn import encoder
from amgn.nn.lora import merge_adapters, saved_state
from amgn.nn.trainable import Trainable
from amgn.readers import reader_type
from amgn.saving import checkpoint
from amgn.selectors import SELECTORS, Selector
from amgn.utils.checksums import digest_files
from amgn_kernels import backend_for
from amgn_train import inference
from amgn_train.checkpoints import Checkpoints, is_whole
from amgn_train.data.prepare import Preparation
from amgn_train.engines.base import DTYPES
from amgn_train.folder import RunFolder
from amgn_train.loop import Stage, fit
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe


class Training:
    def __init__(self, recipe: Recipe, preparation: Preparation, folder: RunFolder, ranks: Ranks) -> None:
        self.recipe, self.preparation, self.folder, self.ranks = recipe, preparation, folder, ranks
        self.tokenizers = {
            n: encoder.load_tokenizer(folder.path / n).backend_tokenizer for n in ("selector", "reader")
        }
        self.selector_file = folder.work / "selector.safetensors"

    def run(self) -> None:
        self._once("selector", self.selector_file, self._train_selector)
        weights = self._train_reader(self._choose_paragraphs())
        if self.ranks.is_main:
            checkpoint.save_model(self.folder.path, self.recipe, _load(self.selector_file) | weights)
        self.ranks.wait()
        self.ranks.say(f"saved the model in {self.folder.path}")

    def _once(self, name: str, path: Path, train: Callable[[], dict[str, torch.Tensor]]) -> None:
        if is_whole(path, self.ranks):
            self.ranks.say(f"{name}: already finished")
            return
        weights = train()
        if self.ranks.is_main:
            checkpoint.save_tensors(path, weights)
        self.ranks.wait()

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
        source = self.recipe.selector_source
        if source or not self.preparation.questions.most_gold:
            state = saved_state(self._selector(source and source / checkpoint.WEIGHTS))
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
        """Its parts in turn. All but the last are kept on disk, like the selector."""
        kind = reader_type(self.recipe.reader.kind)
        if kind.fused:
            backend = backend_for(self.ranks.device, DTYPES[self.recipe.precision])
            self.ranks.say(f"reader: graph updates run on the {backend} backend")
        learnt: dict[str, Path] = {}
        for part in kind.parts[:-1]:
            path = self.folder.work / f"{_stage_name(part)}.safetensors"
            self._once(_stage_name(part), path, partial(self._train_part, part, chosen, learnt))
            learnt[part] = path
        weights = self._train_part(kind.parts[-1], chosen, learnt)
        for path in learnt.values():
            weights |= _load(path)
        return weights

    def _train_part(
        self, part: str, chosen: list[list[int]], learnt: dict[str, Path]
    ) -> dict[str, torch.Tensor]:
        recipe, device, name = self.recipe, self.ranks.device, _stage_name(part)
        torch.manual_seed(recipe.seed)
        architecture = checkpoint.load_architecture(self.folder.path / "reader")
        reader = reader_type(recipe.reader.kind)(recipe.reader, recipe.graph, architecture, pretrained=True)
        for earlier, path in learnt.items():
            module = reader.get_submodule(earlier)
            checkpoint.load_weights(module, path, f"{_stage_name(earlier)}.")
            merge_adapters(module.to(device).eval())

        spec = reader.dataset_spec(part, self.tokenizers["reader"])
        rows = self.preparation.features(spec, self.tokenizers["reader"], chosen, list(learnt.values()))
        if not len(rows.table):
            raise UserError(f"{', '.join(recipe.train)} has too few questions to train {name}")
        if "dropped" in rows.table.column_names:
            self.ranks.say(report_dropped(rows.table["dropped"].to_pylist()))
        model = reader.get_submodule(part)
        assert isinstance(model, Trainable)
        schedule = recipe.reader_training.model_copy(update=spec.schedule)
        return self._fit(
            Stage(name, model, schedule, rows.lengths(), lambda at: spec.collate(rows.take(at), device))
        )


def _load(path: Path) -> dict[str, torch.Tensor]:
    """An earlier stage's weights, which have lain on disk while the later ones trained."""
    checkpoint.verify_tensors(path)
    return load_file(path)


def _stage_name(part: str) -> str:
    """Also the prefix of the part's weights in a saved model."""
    return f"reader.{part}" if part else "reader"

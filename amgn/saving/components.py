"""Building a model's selector, judge or reader from its folder, and setting one up to predict."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from amgn.config import EncoderConfig
from amgn.nn.component import Component
from amgn.nn.precision import resolve
from amgn.nn.speedups import set_precision, skip_padding
from amgn.readers import reader_type
from amgn.readers.judge import Judge
from amgn.saving import checkpoint
from amgn.saving.model_config import ModelConfig
from amgn.selectors import SELECTORS
from amgn.text.hub_tagger import HubTagger

# Each takes the model's settings, and gives a class with its own settings already bound.
_CLASSES: dict[str, Callable[[ModelConfig], partial[Any]]] = {
    "selector": lambda model: partial(SELECTORS[model.selector.kind], model.selector),
    "judge": lambda model: partial(Judge, model.encoders["judge"]),
    "reader": lambda model: partial(reader_type(model.reader.kind), model.reader, model.graph),
}


def parts_of(name: str, config: ModelConfig) -> tuple[str, ...]:
    """The submodules of that component that are trained in turn."""
    kind: Any = _CLASSES[name](config).func
    return kind.parts


def build(name: str, config: ModelConfig, folder: Path, weights: Path | None) -> Any:
    """One component, on the CPU and in float32.

    Args:
        name: "selector", "judge" or "reader".
        config: The whole model's settings.
        folder: A model's or a run's, which has the encoder's architecture and tokenizer.
        weights: A file that holds the component's. Without one, only the encoder is pretrained.
    """
    component = _CLASSES[name](config)(
        checkpoint.load_architecture(folder / name), pretrained=weights is None
    )
    if weights:
        checkpoint.load_weights(component, weights, f"{name}.")
    component.tokenizer = checkpoint.load_tokenizer(folder / name, config.encoders[name]).backend_tokenizer
    return component


def load(name: str, config: ModelConfig, folder: Path, device: torch.device, precision: str) -> Any:
    """One component of a finished model, ready to predict."""
    component = build(name, config, folder, folder / checkpoint.WEIGHTS)
    for_prediction(component, device, precision)
    if component.tagger:
        place_tagger(component.tagger, component.config, device, precision)
    return component


def for_prediction(component: Component, device: torch.device, precision: str = "auto") -> None:
    """Make a trained component predict as fast as it can, in place."""
    encoder = component.to(device).eval().pretrained()[0]
    if device.type == "cpu":
        skip_padding(encoder, first_token_only=component.first_token_only)
    set_precision(encoder, resolve(precision, component.config, device))


def place_tagger(
    tagger: HubTagger, reader: EncoderConfig, device: torch.device, precision: str = "auto"
) -> None:
    """The same for a reader's tagger, which runs in the arithmetic of that reader's encoder."""
    arithmetic = resolve(precision, reader, device)
    if device.type == "cpu":
        skip_padding(tagger.model.base_model)
    set_precision(tagger.model.to(device).base_model, arithmetic)

"""AMGN: multi-hop question answering that shows its evidence."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amgn.data.example import Paragraph
    from amgn.pipeline import Pipeline
    from amgn.prediction import Prediction
    from amgn.retrieval import Collection, Retriever

__version__ = "0.5.0"
__all__ = ["Collection", "Paragraph", "Pipeline", "Prediction", "Retriever"]
_MODULES = {
    "Collection": "retrieval",
    "Paragraph": "data.example",
    "Pipeline": "pipeline",
    "Prediction": "prediction",
    "Retriever": "retrieval",
}


def __getattr__(name: str) -> Any:
    # Deferred, so that `amgn --help` and `amgn evaluate` do not wait for torch.
    if name in _MODULES:
        return getattr(import_module(f"amgn.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'amgn' has no attribute {name!r}")

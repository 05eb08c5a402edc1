"""AMGN: multi-hop question answering that shows its evidence."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amgn.pipeline import Pipeline

__all__ = ["Pipeline"]


def __getattr__(name: str) -> Any:
    # Deferred, so that `amgn --help` and `amgn evaluate` do not wait for torch.
    if name == "Pipeline":
        from amgn.pipeline import Pipeline

        return Pipeline
    raise AttributeError(f"module 'amgn' has no attribute {name!r}")

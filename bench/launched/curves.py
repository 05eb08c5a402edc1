"""Reading a run's curves back."""

from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def curve(logs: Path, tag: str) -> dict[int, float]:
    """One of a stage's curves, by step. It is empty if the stage has none of that name."""
    events = EventAccumulator(str(logs)).Reload()
    return (
        {event.step: event.value for event in events.Scalars(tag)} if tag in events.Tags()["scalars"] else {}
    )

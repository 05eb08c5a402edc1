"""The training loop of one stage: its steps, curves, checkpoints and dev scores."""

import time
from contextlib import ExitStack, closing
from pathlib import Path

from torch import Tensor

from amgn.utils.progress import progress
from amgn_train.best import Best, Scores
from amgn_train.checkpoints import Checkpoints, CheckpointWriter, restore_weights, untrained_weights
from amgn_train.curves import open_curves
from amgn_train.data.batches import BatchOrder
from amgn_train.data.loading import load_ahead
from amgn_train.meter import Meter
from amgn_train.optimizers import rate_factor
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe
from amgn_train.stopping import STATUS, StopSignal
from amgn_train.trainer import Stage, Trainer

_SCORINGS = 4  # In a stage, unless `eval_steps` is set.


def fit(
    stage: Stage, recipe: Recipe, ranks: Ranks, checkpoints: Checkpoints, logs: Path, best: Best | None
) -> dict[str, Tensor]:
    """Train from the newest whole checkpoint, if any.

    Returns the weights that `best` prefers, or else the final ones. They are whole on the first rank.
    On SIGTERM, it takes a checkpoint and raises SystemExit.
    """
    schedule = stage.schedule
    order = BatchOrder(stage.lengths, schedule.batch_size, recipe.seed)
    steps = schedule.epochs * order.steps_per_epoch
    steps = min(steps, schedule.max_steps or steps)

    def rate(step: int) -> float:
        return rate_factor(step, steps, schedule.warmup)

    # If training only does harm, the weights that it started from are kept.
    start = (
        best.consider(0, untrained_weights(stage.model)) if best and recipe.init and best.scored < 0 else {}
    )
    saved = checkpoints.newest(ranks)
    if saved:
        restore_weights(stage.model, saved)
    trainer = Trainer(stage, recipe, ranks)
    recipe, state, done = trainer.recipe, trainer.state, 0
    if saved:
        done = state.restore(saved)
        ranks.say(f"{stage.name}: resuming after step {done} of {steps}")
    eval_steps, log_steps = recipe.eval_steps or -(-steps // _SCORINGS), recipe.log_steps or 1

    def is_scored(step: int) -> bool:
        return bool(best and step > best.scored and (step % eval_steps == 0 or step == steps))

    with ExitStack() as stack:
        stop = stack.enter_context(StopSignal(ranks))
        total, seen = order.examples_before(steps), order.examples_before(done)
        bar = stack.enter_context(progress(stage.name, total, done=seen, show=ranks.is_main))
        curves = stack.enter_context(open_curves(logs, done + 1 if done else 0)) if ranks.is_main else None
        writer = stack.enter_context(CheckpointWriter(checkpoints, recipe.keep_checkpoints))

        def add_scores(step: int, scores: Scores) -> None:
            if curves and scores:
                curves.add(step, **{f"dev/{name}": value for name, value in scores.items()})

        add_scores(0, {} if done else start)
        if best and done and is_scored(done):
            add_scores(done, best.consider(done, state.weights()))
        keys = order.between(done, steps)
        loaded = load_ahead(trainer.load, keys) if recipe.prefetch else (trainer.load(key) for key in keys)
        stack.enter_context(closing(loaded))
        meter = Meter(bar, curves, lambda step: rate(step) * schedule.learning_rate, ranks)
        batches = zip(order.between(done, steps), meter.waiting_for(loaded), strict=True)
        step, saved_at = done, time.monotonic()
        for step, (batch, passes) in enumerate(batches, done + 1):
            trainer.step(step - 1, passes, rate(step - 1))
            meter.count(stage.lengths[batch])
            stops, scores = stop.poll(), is_scored(step)
            # Scoring, and what follows a stage, may outlast the time that a pre-empted job is given.
            saves = stops or scores or step == steps or step % (recipe.checkpoint_steps or steps) == 0
            if step % log_steps and not saves:
                continue

            # The host waits for the device only here, and nothing is saved before the steps are checked.
            meter.report(trainer.read_steps(), state.skipped_steps if recipe.precision == "fp16" else None)
            writer.check()
            if saves or ranks.gather(time.monotonic() - saved_at >= 60 * recipe.checkpoint_minutes)[0]:
                writer.save(state, step)
                saved_at = time.monotonic()
            if stops:
                break
            if best and scores:
                add_scores(step, best.consider(step, state.weights()))
            meter.restart()
        writer.finish()
        stops = stop.count()
    if stops:
        ranks.say(f"{stage.name}: stopped by SIGTERM after step {step} of {steps}. The same command resumes.")
        ranks.wait()  # A launcher ends the others as soon as one rank has left.
        raise SystemExit(STATUS)
    weights = best.weights() if best else state.weights()
    state.engine.close()
    return weights

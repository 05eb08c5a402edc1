"""The training loop of one stage: its steps, curves, checkpoints and dev scores."""

import time
from contextlib import ExitStack, closing
from pathlib import Path

from torch import Tensor

from amgn.utils.progress import progress
from amgn_train.best import Best
from amgn_train.checkpoints import Checkpoints, CheckpointWriter, restore_weights
from amgn_train.curves import open_curves
from amgn_train.data.batches import BatchOrder
from amgn_train.data.loading import load_ahead
from amgn_train.optimizers import rate_factor
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe
from amgn_train.trainer import Stage, Trainer

_SCORINGS = 4  # In a stage, unless `eval_steps` is set.


def fit(
    stage: Stage, recipe: Recipe, ranks: Ranks, checkpoints: Checkpoints, logs: Path, best: Best | None
) -> dict[str, Tensor]:
    """Train from the newest whole checkpoint, if any.

    Returns the weights that `best` prefers, or else the final ones. They are whole on the first rank.
    """
    schedule = stage.schedule
    order = BatchOrder(stage.lengths, schedule.batch_size, recipe.seed)
    steps = schedule.epochs * order.steps_per_epoch
    steps = min(steps, schedule.max_steps or steps)

    saved = checkpoints.newest(ranks)
    if saved:
        restore_weights(stage.model, saved)
    trainer = Trainer(stage, recipe, ranks)
    recipe, done = trainer.recipe, 0
    if saved:
        done = trainer.state.restore(saved)
        ranks.say(f"{stage.name}: resuming after step {done} of {steps}")
    eval_steps, log_steps = recipe.eval_steps or -(-steps // _SCORINGS), recipe.log_steps or 1

    with ExitStack() as stack:
        total, seen = order.examples_before(steps), order.examples_before(done)
        bar = stack.enter_context(progress(stage.name, total, done=seen, show=ranks.is_main))
        curves = stack.enter_context(open_curves(logs, done + 1 if done else 0)) if ranks.is_main else None
        writer = stack.enter_context(CheckpointWriter(checkpoints, recipe.keep_checkpoints))

        def score(step: int) -> None:
            if best:
                scores = best.consider(step, trainer.state.weights())
                if curves:
                    curves.add(step, **{f"dev/{name}": value for name, value in scores.items()})

        if recipe.init and not done:
            score(0)  # If training only does harm, the weights that it started from are kept.
        keys = order.between(done, steps)
        loaded = load_ahead(trainer.load, keys) if recipe.prefetch else (trainer.load(key) for key in keys)
        stack.enter_context(closing(loaded))
        smooth, examples = None, 0
        logged_at = saved_at = time.monotonic()
        for step, (batch, passes) in enumerate(
            zip(order.between(done, steps), loaded, strict=True), done + 1
        ):
            trainer.step(step - 1, passes, rate_factor(step - 1, steps, schedule.warmup))
            examples += len(batch)
            scores_now = best and (step % eval_steps == 0 or step == steps)
            saves_now = recipe.checkpoint_steps and step % recipe.checkpoint_steps == 0
            if step % log_steps and step < steps and not scores_now and not saves_now:
                continue

            # The host waits for the device only here, and nothing is saved before the losses are checked.
            losses = [taken.loss for taken in trainer.read_steps()]
            speed = examples / (time.monotonic() - logged_at)
            for number, loss in enumerate(losses, step + 1 - len(losses)):
                smooth = loss if smooth is None else 0.95 * smooth + 0.05 * loss
                if curves:
                    rate = rate_factor(number - 1, steps, schedule.warmup) * schedule.learning_rate
                    curves.add(number, loss=loss, learning_rate=rate, examples_per_second=speed)
            bar.set_postfix_str(f"loss {smooth:.3f}", refresh=False)
            bar.update(examples)
            writer.check()
            if scores_now:
                score(step)
            overdue = ranks.gather(time.monotonic() - saved_at >= 60 * recipe.checkpoint_minutes)[0]
            if (saves_now or overdue) and step < steps:
                writer.save(trainer.state, step)
                saved_at = time.monotonic()
            examples, logged_at = 0, time.monotonic()
    weights = best.weights() if best else trainer.state.weights()
    trainer.state.engine.close()
    return weights

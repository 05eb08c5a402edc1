"""One run: its checks and its folder, then training, then the dev scores."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from amgn.config import SCRATCH, CitingConfig
from amgn.data.submission import DEV_PREDICTIONS
from amgn.errors import UserError
from amgn.nn import encoder
from amgn.nn.scratch import scratch_tokenizer
from amgn.readers import DEFAULT_READER, reader_type
from amgn.saving import checkpoint
from amgn.saving.locate import digest_model, run_record
from amgn.text.mentions import MentionFinder
from amgn.utils.atomic import write_text
from amgn.utils.pretrained import newest_revision
from amgn_train.data.cache import Cache
from amgn_train.data.prepare import Preparation
from amgn_train.data.questions import Questions
from amgn_train.dev import DevSet, calibrate
from amgn_train.folder import RunFolder
from amgn_train.hardware import for_device
from amgn_train.optimizers import optimizer_class
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe, merge
from amgn_train.stages import Training, check_init


def run(recipe: Recipe, out: Path, limit: int | None, ranks: Ranks) -> dict[str, Any] | None:
    """Train, or carry on training, into `out`. Returns the dev scores if the recipe has dev data."""
    if not recipe.train:
        raise UserError("this recipe names no training data: pass --train")
    recipe = with_batch_scale(for_device(recipe, ranks.device), ranks.world_size, out)
    # Everything that can be refused is refused before the first download.
    optimizer_class(recipe, ranks.device)
    if recipe.wants_deepspeed:
        from amgn_train.engines.zero import check_settings

        check_settings(recipe)

    files = reader_type(recipe.reader.kind).check_training_files(recipe.reader)
    questions = Questions(recipe.train, limit, unique_ids=False)
    if questions.has_unanswerable:
        recipe = recipe.for_unanswerable()
        if not recipe.reader.can_abstain:
            ranks.say(
                'note: some questions are unanswerable, but this reader will not learn to say "not found".'
            )
    if recipe.calibrate and not isinstance(recipe.reader, CitingConfig):
        raise UserError(f"the reader {recipe.reader.kind} cannot be calibrated. Leave out --calibrate.")
    cache = Cache(recipe.cache_dir)
    dev = DevSet(recipe.dev, limit, cache, ranks) if recipe.dev else None
    held_out = [
        DevSet(source, limit, cache, ranks, borrow=recipe.selector.top_k) for source in recipe.calibrate
    ]
    if questions.mislabelled:
        raise UserError(f"{questions.mislabelled[0]}: no supporting fact names a paragraph of its question")
    _note_what_is_not_learnt(recipe, questions, ranks)
    recipe = _with_revisions(recipe, out, ranks)
    defaults = Recipe.model_validate({"reader": {"kind": recipe.reader.kind}}).identity()
    folder = RunFolder(
        out,
        {
            **recipe.identity(),
            "training_data": questions.digest + files,
            "init": recipe.init and digest_model(recipe.init),
        },
        merge(defaults, {"reader": {"kind": DEFAULT_READER}, "init": None}),
    )
    folder.check()

    with ExitStack() as stack:
        if ranks.is_main:
            encoders = {} if folder.finished else _fetch_encoders(recipe, questions, out)
            stack.enter_context(folder.claim())
            for name, parts in encoders.items():
                folder.keep_encoder(name, *parts)
        # Only now that the folder is ours: another job may have finished while we waited for it.
        if ranks.gather(folder.finished)[0]:
            checkpoint.load_config(out)  # A damaged model is not finished, and its checkpoints must stay.
            ranks.say(f"{out} is already finished")
        else:
            Training(recipe, Preparation(questions, recipe, ranks), dev, folder, ranks).run()
        if ranks.is_main:
            folder.clear_work()
        calibrate(out, [dev, *held_out] if dev else held_out, questions, ranks, again=bool(held_out))
        if dev is None:
            return None
        submission, scores = dev.score_model(out)
        if ranks.is_main:
            write_text(out / DEV_PREDICTIONS, submission.to_json())
            write_text(out / "dev_scores.json", json.dumps(scores, indent=2) + "\n")
        return scores


def _note_what_is_not_learnt(recipe: Recipe, questions: Questions, ranks: Ranks) -> None:
    if not questions.most_gold:
        learns = (
            "can learn what to cite only from its answers"
            if recipe.borrows
            else "will not learn what to cite"
        )
        ranks.say(f"note: no question has supporting facts, so this model {learns}.")
        if not recipe.reuses("selector"):
            ranks.say(
                "note: its selector stays untrained. To choose among more than selector.top_k paragraphs, "
                "set selector_from=@starter, or add a --train file that has supporting facts."
            )
    if recipe.judge and not (questions.yes_no_count or recipe.source("judge")):
        ranks.say("note: no question has yes or no as its answer, so the judge stays untrained.")
    if questions.most_gold > min(recipe.selector.top_k, recipe.reader.most_cited or recipe.selector.top_k):
        ranks.say(
            f"note: questions need up to {questions.most_gold} paragraphs, more than this model will read or "
            "cite. Raise selector.top_k and unset reader.rules.cited_paragraphs, as starter-wide does."
        )


def with_batch_scale(recipe: Recipe, ranks: int, out: Path) -> Recipe:
    """With `batch_scale` decided. A run in `out` keeps its own, so it can resume on other ranks."""
    if recipe.batch_scale != "auto":
        return recipe
    began = run_record(out).get("batch_scale")
    return recipe.model_copy(update={"batch_scale": began if isinstance(began, int) else ranks})


def _with_revisions(recipe: Recipe, out: Path, ranks: Ranks) -> Recipe:
    """Each encoder from the hub at one commit: that of the run in `out`, or else the newest."""
    record = run_record(out)
    for name, config in recipe.encoders.items():
        if record and (config.revision is None or recipe.source(name)):
            part = record.get(name)
            revision = part.get("revision") if isinstance(part, dict) else None
        elif config.revision or config.encoder == SCRATCH or recipe.source(name):
            continue
        else:
            revision = ranks.gather(newest_revision(config.encoder) if ranks.is_main else None)[0]
        recipe = recipe.model_copy(update={name: config.model_copy(update={"revision": revision})})
    return recipe


def _fetch_encoders(recipe: Recipe, questions: Questions, out: Path) -> dict[str, tuple[Any, Any]]:
    """The configurations and tokenizers that `out` lacks. A wrong name fails before `out` is claimed."""
    if reader_type(recipe.reader.kind).uses_mentions:
        MentionFinder(recipe.graph.mentions)
    if recipe.init:
        check_init(recipe, recipe.init)
    found = {}
    for name, config in recipe.encoders.items():
        if (out / name).exists():
            continue
        if model := recipe.source(name):
            found[name] = (
                checkpoint.load_architecture(model / name),
                checkpoint.load_tokenizer(model / name, config),
            )
        elif config.encoder == SCRATCH:
            texts = (t for e in questions for t in (e.question, *(p.layout()[0] for p in e.paragraphs)))
            architecture, tokenizer = found[name] = (
                encoder.load_architecture(config),
                scratch_tokenizer(texts),
            )
            architecture.vocab_size = len(tokenizer)
        else:
            found[name] = (
                encoder.load_architecture(config),
                encoder.load_tokenizer(config.encoder, config.revision),
            )
    if recipe.gradient_checkpointing:
        for name, config in recipe.encoders.items():
            if not recipe.reuses(name):
                architecture = found[name][0] if name in found else checkpoint.load_architecture(out / name)
                encoder.check_recomputes(config, architecture)
    return found

"""Scores an adapter beside its base model and the baselines."""

from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from mlx_stable import console
from mlx_stable.config import Options
from mlx_stable.errors import InputError
from mlx_stable.evaluation import classifier_file
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.evaluation.scored_task import task_to_score
from mlx_stable.inference.model import InferenceModel
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing import pooling
from mlx_stable.processing.earlier_run import answer_limit
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.validate import ValidatedData, validate
from mlx_stable.tasks import describe_task
from mlx_stable.training import host
from mlx_stable.training.callbacks import Log
from mlx_stable.training.distributed import ProcessGroup
from mlx_stable.training.memory.budget import require_room_for_weights
from mlx_stable.training.memory.manager import MemoryManager
from mlx_stable.training.memory.planner import Planner
from mlx_stable.training.objectives import objective_class
from mlx_stable.training.scorer import Scorer
from mlx_stable.training.stability.preflight import promote_inexact_blocks


@dataclass(frozen=True)
class Evaluation:
    data: ValidatedData
    scored_rows: int
    assessment: Assessment


def score_model(options: Options) -> Evaluation:
    if options.batch_size == "auto":
        raise InputError("--batch-size auto plans a training step. Give a number.")
    if console.launched_rank() is not None:
        raise InputError("eval runs on one machine. Start it without mlx.launch.")
    options.require("model_path", "dataset")
    kind, folder, group = objective_class(options), ModelFolder.from_options(options), ProcessGroup()
    data = validate(options, folder, date.today(), "score", kind.supervision)
    data.require_usable(options.skip_bad_rows)
    longest = data.splits["train"].stats.longest_answer
    options = replace(options, max_new_tokens=answer_limit(options, folder, longest))
    found = Assessment(task_to_score(options, folder, data))
    console.note(describe_task(found.task, options.task))
    require_room_for_weights(options, folder)
    inference, split = InferenceModel(options, folder, resident=False), data.splits["train"]
    model, adapter, loader = (
        inference.model,
        inference.adapter,
        Loader(split, inference.features, options.workers),
    )
    sides = {"base": adapter.identity_weights, "adapter": adapter.installed} if adapter else {"base": None}
    objective = kind(options, model, adapter, inference.scores)
    objective.reference_weights = sides["base"]
    planner = Planner.measure(options, objective, None, loader, data, group)
    memory = MemoryManager(planner, planner.choose(), Log())
    if memory.plan.relative_time > 1:
        console.note(memory.plan.describe())
    scorer, rows = Scorer(objective, loader, group, memory), split.stats.by_length()
    answered = [index for index in rows if split.examples[index].has_answer]
    if cut := int((split.stats.rows["answer_tokens"] > options.answer_limit).sum()):
        console.warn(
            f"The right answers of {console.plural(cut, 'row')} are over --max-new-tokens. Raise it."
        )
    classifier = None
    if options.adapter_path and found.task.choices and pooling.is_possible(loader):
        features = classifier_file.features_id(folder, options)
        classifier = classifier_file.load(Path(options.adapter_path).expanduser(), features)
    with host.staying_awake(), memory.in_force():
        promote_inexact_blocks(objective, loader, group, rows[:1], memory.log)
        memory.encode_first([(loader, rows)])
        for side, weights in sides.items():
            found.ask(side, scorer, sorted(rows), options.answer_limit, weights)
            found.losses[side] = scorer(answered, f"Scoring ({side})") if answered else {"loss": None}
        found.add_baselines(classifier, pooling.pooled_features(loader, rows) if classifier else {})
    found.conclude(split.stats.rows, data.seen_in_training("train"), options.answer_limit)
    return Evaluation(data, len(answered), found)

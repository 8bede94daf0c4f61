"""How a run ends: its adapter is set against the baselines, and its data is looked over."""

from mlx_stable.evaluation import audit, classifier_file, verdict
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.processing import pooling
from mlx_stable.training.checkpointing.run import Run
from mlx_stable.training.trainer import Trainer
from mlx_stable.training.whole_step import WholeStep

_NO_ANSWERS = "These rows have no answers to compare, so go by the validation loss or reward."


def assess(trainer: Trainer, run: Run) -> Assessment:
    """On rank 0 alone, once the adapter is saved."""
    task, validator, found = trainer.data.task, trainer.validator, Assessment(trainer.data.task)
    if not (trainer.options.score_rows and run.folder):
        return found
    loaders = {"train": trainer.loader} | ({"validation": validator.scorer.loader} if validator else {})
    if isinstance(trainer.step, WholeStep):
        trainer.step.shards.release()
    with trainer.memory.in_force(), trainer.adapter.using(trainer.adapter.installed):
        trainer.memory.load_decoder()
        if validator:
            rows = validator.scorer.loader.split.stats.spread(trainer.options.score_rows)
            sides = {"base": trainer.adapter.identity_weights}
            sides |= {"start": trainer.divergence.start_weights} if trainer.options.adapter_path else {}
            sides["adapter"] = trainer.state.adapter_weights()[0]
            for side, weights in sides.items():
                found.ask(side, validator.scorer, rows, validator.longest_answer, weights)
        if pooling.is_possible(trainer.loader):
            found.audit = audit.audit(task, loaders, only_cached=True)
    if classifier := found.audit.classifier:
        with run.folder.writing():
            features = classifier_file.features_id(trainer.inference.folder, trainer.options)
            classifier_file.save(run.path, classifier, features)
    if validator:
        found.add_baselines(classifier, found.audit.vectors.get("validation", {}))
        found.conclude(
            validator.scorer.loader.split.stats.rows, validator.seen_in_training, validator.longest_answer
        )
    return found


def closing_words(found: Assessment) -> str:
    return (
        found.verdict["message"] if found.verdict else _NO_ANSWERS if found.answers else verdict.NO_VALIDATION
    )

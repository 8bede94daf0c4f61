"""What `eval` prints and writes."""

import json
from dataclasses import replace
from pathlib import Path
from typing import cast

from mlx_stable.core import events, ownership
from mlx_stable.core.errors import InputError
from mlx_stable.core.options import ModelOptions
from mlx_stable.core.results import EvalResult
from mlx_stable.evaluation import trust
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.evaluation.review import Reviewer
from mlx_stable.evaluation.reviewing import OTHER_QUESTION
from mlx_stable.processing.validate import ValidatedData
from mlx_stable.reporting import report
from mlx_stable.reporting.pictures import Thumbnails
from mlx_stable.reporting.scores import Table, tables
from mlx_stable.reporting.trust import TrustSection, section
from mlx_stable.tasks.base import Answer
from mlx_stable.training.checkpointing.run_folder import REPORT_FILE, RUN_FILE, RunFolder

PREDICTIONS_FILE = "predictions.jsonl"


def require_free(output: Path) -> None:
    if ownership.is_ours(output / RUN_FILE):
        raise InputError(
            f"{output} holds a run, whose report this would replace. Choose another --output-path."
        )
    ownership.require_replaceable([output / PREDICTIONS_FILE, output / REPORT_FILE])
    if not next(place for place in [output, *output.absolute().parents] if place.exists()).is_dir():
        raise InputError(f"Cannot create {output}, as a file is in the way. Choose another --output-path.")


def publish(found: Assessment, data: ValidatedData, options: ModelOptions, output: Path) -> EvalResult:
    split, scores = data.splits["train"], found.scores
    answered = sum(split.examples[index].has_answer for index in split.stats.rows["index"])
    rows, seen = len(split.stats.rows), data.seen_in_training("train")
    caveat = _caveat(seen, rows, data.history.is_complete) if "adapter" in scores or seen != 0 else ""
    for table in tables(scores, found.subject):
        _print_table(table)
    reviewer, answers = found.reviewer or Reviewer(found.task), found.answers[found.subject]
    trusted = trust.measure(reviewer, answers, split.stats.rows)
    shown = section(trusted, reviewer.validated, len(answers))
    if any(map(reviewer.asks_another_question, answers)):
        shown.remarks.append(OTHER_QUESTION)
    _print_trust(shown)
    lead = found.verdict["message"] if found.verdict else ""
    for words in filter(None, (caveat, lead)):
        events.say(f"\n{words}")

    predictions_path, report_path = output / PREDICTIONS_FILE, output / REPORT_FILE
    pairs = zip(answers, found.answers["base"], strict=True)
    try:
        output.mkdir(parents=True, exist_ok=True)
        ownership.write(predictions_path, "".join(_line(reviewer, *pair) for pair in pairs).encode())
    except OSError as error:
        raise InputError(
            f"Cannot write to {output}: {error.strerror}. Choose another --output-path."
        ) from error
    records = RunFolder(Path(options.adapter_path).expanduser()).read_log() if options.adapter_path else []
    thumbnails = Thumbnails({"validation": split})
    page = report.page(str(options.model_path), lead, caveat, found, thumbnails, records, trust=shown)
    report.write(report_path, page)
    events.say(f"\nPredictions: {predictions_path}\nReport: {report_path}")

    counts = {"rows": rows, "scored_rows": answered, "seen_in_training": seen}
    task = {"task": found.task.name, "constant_answer": found.task.constant, "verdict": found.verdict}
    paths = {"predictions_path": str(predictions_path), "report_path": str(report_path)}
    return cast(EvalResult, counts | task | scores[found.subject] | scores | paths | {**trusted})


def _print_table(table: Table) -> None:
    events.say(f"\n{table.title}")
    events.table(table.header, table.rows)


def _print_trust(shown: TrustSection) -> None:
    if shown.table:
        _print_table(shown.table)
    if shown.remarks:
        events.say("\n" + "\n".join(shown.remarks))


def _line(reviewer: Reviewer, row: Answer, base: Answer) -> str:
    """A line of predictions.jsonl. `correct` judges the generated answer, not the likeliest label."""
    task = reviewer.task
    line = {name: getattr(row, name) for name in ("file", "row", "question", "expected")}
    line |= {"prediction": row.answer, "base_prediction": base.answer}
    line["correct"] = None if row.expected is None else task.is_right(replace(row, probabilities={}))
    line |= {"parsed": task.cells(row)} if task.columns else {}
    review = reviewer.review(row)
    line |= {"review": review.words, **review.figures, "images": list(row.images)}
    line["unconstrained_prediction"] = row.unconstrained
    line |= {"wrong_fields": task.wrong_fields(row)} if task.fields and row.expected is not None else {}
    return json.dumps(line) + "\n"


def _caveat(seen: int | None, rows: int, is_complete: bool) -> str:
    if seen is None:
        return "It is unknown whether the adapter was trained on these rows: it has no record of its data."
    if rows == 1:
        return f"This row was {'' if seen else 'not '}seen in training."
    if seen == 0:
        return f"None of these {rows:,} rows was seen in training."
    return (
        f"{'' if is_complete else 'At least '}{seen:,} of these {rows:,} rows were seen in training, so the "
        "adapter's scores are better than new data would give."
    )

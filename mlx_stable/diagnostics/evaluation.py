"""Scores a base model and its adapter side by side."""

import json
from datetime import date
from pathlib import Path
from typing import Any

from mlx_stable import console, ownership
from mlx_stable.config import Options
from mlx_stable.diagnostics import report, text_scores
from mlx_stable.errors import InputError
from mlx_stable.training import host, scoring
from mlx_stable.training.guard import warn_only
from mlx_stable.training.preflight import promote_inexact_blocks
from mlx_stable.training.ranks import Ranks
from mlx_stable.training.run_folder import REPORT_FILE, RUN_FILE, RunFolder
from mlx_stable.training.workbench import Workbench

PREDICTIONS_FILE = "predictions.jsonl"
_ROLE = "train"
_LABELS = {"base": "Before", "adapter": "After"}

Table = tuple[list[str], list[list[object]]]


def evaluate(options: Options, output: Path) -> dict[str, Any]:
    if options.batch_size == "auto":
        raise InputError("--batch-size auto plans a training step. Give a number.")
    if ownership.is_ours(output / RUN_FILE):
        raise InputError(
            f"{output} holds a run, whose report this would replace. Choose another --output-path."
        )
    ownership.require_replaceable([output / PREDICTIONS_FILE, output / REPORT_FILE])
    if console.launched_rank() is not None:
        raise InputError("eval runs on one machine. Start it without mlx.launch.")
    bench, ranks = Workbench.prepare(options, date.today(), "score"), Ranks(options.peer_timeout)
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {output}: {error.strerror}. Choose another --output-path."
        ) from error
    rows, examples = bench.by_length(_ROLE), bench.data.examples[_ROLE]
    answered = [index for index in rows if examples[index].has_answer]
    adapter = bench.forward.adapter
    sides = {"base": adapter.neutral_weights, "adapter": adapter.installed} if adapter else {"base": None}
    scores: dict[str, dict[str, Any]] = {}
    answers: dict[str, list[scoring.Answer]] = {side: [] for side in sides}
    with host.staying_awake(), host.limiting_buffers():
        promote_inexact_blocks(bench, ranks, rows[:1], warn_only)
        for side, weights in sides.items():
            if adapter and weights is not None:
                adapter.install(weights)
            with console.progress(f"Answering ({side})", len(rows)) as advance:
                for answer in scoring.answers(bench, _ROLE, sorted(rows)):
                    answers[side].append(answer)
                    advance(1)
            losses = (
                scoring.mean_metrics(bench, _ROLE, answered, options.batch_size, ranks) if answered else {}
            )
            pairs = [(given.answer, given.expected) for given in answers[side] if given.expected is not None]
            scores[side] = {"loss": None} | losses | text_scores.score(pairs)

    tables = {"Scores": _score_table(scores)} | _confusion_tables(scores)
    seen = bench.data.seen_in_training(_ROLE)
    caveat = _caveat(seen, len(rows), bench.data.history.is_complete) if adapter else ""
    _write(bench, output, answers, tables, caveat)
    for title, (header, lines) in tables.items():
        if lines:
            console.say(f"\n{title}")
            console.table(header, lines)
    if caveat:
        console.say(f"\n{caveat}")
    console.say(f"\nPredictions: {output / PREDICTIONS_FILE}\nReport: {output / REPORT_FILE}")
    paths = {"predictions_path": str(output / PREDICTIONS_FILE), "report_path": str(output / REPORT_FILE)}
    counts = {"rows": len(rows), "scored_rows": len(answered), "seen_in_training": seen}
    return counts | scores[list(sides)[-1]] | scores | paths


def _caveat(seen: int | None, rows: int, is_complete: bool) -> str:
    if seen is None:
        return "It is unknown whether the adapter was trained on these rows: it has no record of its data."
    if seen == 0:
        return f"None of these {rows:,} rows was seen in training."
    return (
        f"{'' if is_complete else 'At least '}{seen:,} of these {rows:,} rows were seen in training, so the "
        "adapter's scores are better than new data would give."
    )


def _score_table(scores: dict[str, dict[str, Any]]) -> Table:
    def cell(side: dict[str, Any], name: str) -> str:
        if side[name] is None:
            return "not finite"
        if name == "exact_match":
            return "{:.1%} (95%: {:.0%} to {:.0%})".format(side[name], *side["exact_match_interval"])
        return f"{side[name]:.1%}" if name.endswith(("_rate", "_accuracy")) else f"{side[name]:.4f}"

    names = [
        name for name in scores["base"] if any(isinstance(side[name], float) for side in scores.values())
    ]
    lines: list[list[object]] = [
        [name.replace("_", " "), *(cell(side, name) for side in scores.values())] for name in names
    ]
    return ["", *(f"{_LABELS[side].lower()} ({side})" for side in scores)], lines


def _confusion_tables(scores: dict[str, dict[str, Any]]) -> dict[str, Table]:
    side = list(scores)[-1]
    if not (counts := scores[side]["confusion"]):
        return {}
    header = ["expected", *(name[:24] for name in next(iter(counts.values())))]
    return {
        f"What the {side} answered": (header, [[name[:24], *row.values()] for name, row in counts.items()])
    }


def _write(
    bench: Workbench,
    output: Path,
    answers: dict[str, list[scoring.Answer]],
    tables: dict[str, Table],
    caveat: str,
) -> None:
    lines, cards = [], []
    for versions in zip(*answers.values(), strict=True):
        last, given = versions[-1], dict(zip(answers, (version.answer for version in versions), strict=True))
        line = {"file": last.file, "row": last.row, "question": last.question, "expected": last.expected}
        line |= {"prediction": last.answer, "base_prediction": given["base"]}
        line["correct"] = None if last.expected is None else text_scores.matches(last.answer, last.expected)
        lines.append(json.dumps(line) + "\n")
        labelled = {_LABELS[side]: answer for side, answer in given.items()}
        cards.append(report.Card(last.index, last.row, last.question, last.expected, labelled))
    try:
        ownership.write(output / PREDICTIONS_FILE, "".join(lines).encode())
    except OSError as error:
        raise InputError(
            f"Cannot write to {output}: {error.strerror}. Choose another --output-path."
        ) from error
    adapter = bench.options.adapter_path
    records = RunFolder(Path(adapter).expanduser()).read_log() if adapter else []
    sections = [
        f"<h2>{report.text(title)}</h2>{report.table(*table)}" for title, table in tables.items() if table[1]
    ]
    sections[1:1] = [report.run_sections(records)] if records else []
    sections.insert(1, report.cards(cards, report.Thumbnails(bench.data.examples[_ROLE])))
    report.write(
        output / REPORT_FILE,
        report.page(str(bench.options.model_path), f"<p>{report.text(caveat)}</p>", *sections),
    )

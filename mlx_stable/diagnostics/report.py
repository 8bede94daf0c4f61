"""report.html: one file, with no script and nothing to fetch. Every piece of a user's text is escaped."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from PIL import Image

from mlx_stable import console, ownership
from mlx_stable.data import images
from mlx_stable.data.dataset import Examples
from mlx_stable.diagnostics.charts import Series, chart
from mlx_stable.diagnostics.text_scores import matches
from mlx_stable.errors import BadRow, InputError, Problem

Records = list[dict[str, Any]]

MAX_CARDS = 48
_MAX_EVENTS = 500
_MAX_TEXT = 600
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_ENDINGS = {"finished": "Finished", "interrupted": "Interrupted", "diverged": "Diverged"}


@dataclass(frozen=True)
class Card:
    index: int
    row: int | None
    question: str
    expected: str | None
    answers: dict[str, str]
    """By label, with the one that counts last."""

    @property
    def is_mistake(self) -> bool:
        return self.expected is not None and not matches(list(self.answers.values())[-1], self.expected)


class Thumbnails:
    def __init__(self, examples: Examples | None) -> None:
        self._examples, self._made = examples, dict[int, str]()

    def of_row(self, index: int) -> str:
        if index not in self._made and self._examples is not None:
            try:
                sources = self._examples[index].images[:4]
                self._made[index] = "".join(_picture(images.read_bytes(source)) for source in sources)
            except BadRow:
                self._made[index] = '<p class="quiet">The image is no longer readable.</p>'
        return self._made.get(index, "")


def _picture(content: bytes) -> str:
    picture, buffer = Image.fromarray(images.decode(content, "the image")), io.BytesIO()
    picture.thumbnail((320, 240))
    picture.save(buffer, "JPEG", quality=80)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}">'


def text(value: object) -> str:
    shown = console.printable(str(value))
    return escape(shown if len(shown) <= _MAX_TEXT else shown[:_MAX_TEXT] + "...")


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{text(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def page(title: str, *sections: str) -> str:
    style = Path(__file__).with_suffix(".css").read_text()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{text(title)}</title><style>{style}</style>"
        f"<body><h1>{text(title)}</h1>{''.join(sections)}</body></html>\n"
    )


def write(path: Path, html: str) -> None:
    try:
        ownership.write(path, html.encode(), durable=False)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def cards(all_cards: list[Card], thumbnails: Thumbnails) -> str:
    if not all_cards:
        return ""
    shown, boxes = sorted(all_cards, key=lambda card: not card.is_mistake)[:MAX_CARDS], []
    for card in shown:
        lines = [f'<p class="quiet">Row {card.row}: {text(card.question)}</p>']
        if card.expected is not None:
            lines.append(f"<p><b>Expected:</b> {text(card.expected)}</p>")
        for label, answer in card.answers.items():
            kind, mark = (
                ("right", " &check;") if matches(answer, card.expected or "") else ("wrong", " &cross;")
            )
            kind, mark = ("", "") if card.expected is None else (kind, mark)
            lines.append(f'<p class="{kind}"><b>{text(label)}:</b> {text(answer)}{mark}</p>')
        boxes.append(f'<div class="card">{thumbnails.of_row(card.index)}{"".join(lines)}</div>')
    count = f" ({len(shown)} of {len(all_cards):,})" if len(shown) < len(all_cards) else ""
    return f'<h2>Answers, mistakes first{count}</h2><div class="cards">{"".join(boxes)}</div>'


def sample_cards(records: Records, thumbnails: Thumbnails) -> str:
    sampled = [record for record in records if record.get("samples")]
    if not sampled:
        return '<p class="quiet">With validation data, sample answers show here.</p>'
    stages = {"Before": sampled[0], "After": sampled[-1]} if len(sampled) > 1 else {"Before": sampled[0]}
    by_row = {label: {s["index"]: s["answer"] for s in record["samples"]} for label, record in stages.items()}
    made = []
    for sample in sampled[-1]["samples"]:
        answers = {
            label: given[sample["index"]] for label, given in by_row.items() if sample["index"] in given
        }
        made.append(Card(sample["index"], sample["row"], sample["question"], sample["expected"], answers))
    return cards(made, thumbnails)


def run_summary(records: Records, total_steps: int) -> str:
    last = records[-1] if records else {}
    step, status = last.get("step", last.get("after_step", 0)), _ENDINGS.get(last.get("event", ""), "Running")
    sentences = [f"{status} at step {step:,} of {total_steps:,}."]
    losses = dict(_series(records, "validation_loss"))
    if best := [record["after_step"] for record in records if record.get("is_best")]:
        start = f"from {losses[0]:.4g} " if 0 in losses else ""
        sentences.append(f"Validation loss went {start}to {losses[best[-1]]:.4g}, at step {best[-1]:,}.")
        sentences.append("That step's adapter is the one saved.")
    return f"<p>{' '.join(sentences)}</p>"


def run_sections(records: Records) -> str:
    def both(name: str) -> dict[str, Series]:
        return {"training": _series(records, name), "validation": _series(records, f"validation_{name}")}

    charts = [
        chart("Loss", both("loss")),
        chart("Reward accuracy", both("reward_accuracy")),
        chart("Reward margin", both("reward_margin")),
        chart("Gradient norm", {"": _series(records, "grad_norm")}, logarithmic=True),
        chart("Loss scale", {"": _series(records, "loss_scale")}, logarithmic=True),
    ]
    curves = f'<h2>Training, by step</h2><div class="charts">{"".join(charts)}</div>'
    return curves + _time(records) + _events(records)


def _series(records: Records, name: str) -> Series:
    return [(r["step" if "step" in r else "after_step"], r[name]) for r in records if r.get(name) is not None]


def _time(records: Records) -> str:
    def total(name: str) -> float:
        return sum(value for _, value in _series(records, name))

    inside = {
        "Encoding images": total("image_seconds"),
        "Waiting for data": total("data_wait_seconds"),
        "Communication": total("communication_seconds"),
    }
    parts = {"Forward, backward and update": total("step_seconds") - sum(inside.values()), **inside}
    parts["Validation"] = total("seconds")
    whole = sum(parts.values())
    rows = [(name, console.duration(part), f"{part / whole:.0%}") for name, part in parts.items() if part > 0]
    return "<h2>Where the time went</h2>" + table(("Stage", "Time", "Share"), rows)


def _events(records: Records) -> str:
    def words(record: dict[str, Any]) -> str:
        if record["event"] not in ("bad_row", "data_warning"):
            return record["message"]
        problem = Problem(record["file"], record["row"], record["message"])
        return f"Left out {problem}" if record["event"] == "bad_row" else str(problem)

    events = [record for record in records if "message" in record]
    skipped = [record for record in events if record["event"] == "bad_row"][_MAX_EVENTS:]
    hidden = set(map(id, skipped))
    rows = [(record["after_step"], words(record)) for record in events if id(record) not in hidden]
    rows += [(0, f"metrics.jsonl lists {console.plural(len(skipped), 'more row')} left out.")] * bool(skipped)
    return "<h2>Events</h2>" + (
        table(("After step", "What happened"), rows)
        if rows
        else "<p>None: no warning, and every step was finite.</p>"
    )

"""Checks every row, plans the memory, and answers in the order of the input."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from mlx_stable import console, progress, storage
from mlx_stable.adapters.files import SavedAdapter
from mlx_stable.config import Options, names_in
from mlx_stable.data.dataset import Examples
from mlx_stable.data.example import ImageSource
from mlx_stable.data.history import DataHistory
from mlx_stable.data.image_index import ImageIndex
from mlx_stable.data.tables import ChosenRows, Table
from mlx_stable.data.values import as_json
from mlx_stable.errors import InputError
from mlx_stable.inference import questions
from mlx_stable.inference.model import InferenceModel
from mlx_stable.inference.questions import Reply
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.precision import resolve_dtype
from mlx_stable.options import ProcessingOptions
from mlx_stable.predicting import inputs
from mlx_stable.predicting.answer_sheet import Settings, open_sheet
from mlx_stable.predicting.matching import Question
from mlx_stable.processing.earlier_run import recorded_task
from mlx_stable.processing.split import Split
from mlx_stable.processing.validate import ValidatedData, make_tokenizer
from mlx_stable.tasks.base import Answer
from mlx_stable.tasks.detection import Detection
from mlx_stable.tasks.text import Text
from mlx_stable.training import host
from mlx_stable.training.callbacks import Log
from mlx_stable.training.distributed import ProcessGroup
from mlx_stable.training.memory.budget import require_room_for_weights
from mlx_stable.training.memory.manager import MemoryManager
from mlx_stable.training.memory.planner import Planner
from mlx_stable.training.objectives import objective_class
from mlx_stable.training.stability.preflight import promote_inexact_blocks

_SHOWN_ERRORS = 5


class Predictor:
    def __init__(self, options: Options, folder: ModelFolder, table: Table) -> None:
        self._options, self._folder, self._table = options, folder, table
        self._tokenizer = make_tokenizer(options, folder, date.today())
        self._format = questions.as_questions(table, options, folder).row_format
        self._image_column = options.image_column or self._format.saved.get("image_column")
        self._task = recorded_task(options, folder) or Text((), "")
        self._added = list(map(inputs.task_column, self._task.columns))
        own = {name for index in range(len(table)) for name in inputs.cells(table[index], None, ())}
        self._review = inputs.review_column({*own, *self._added})
        self.errors: list[str] = []
        """The first few."""
        self.counts = {"rows": len(table), "answered": 0, "errors": 0, "answered_before": 0, "cut": 0}

    def to_terminal(self, streams: bool, keeps: bool) -> list[dict[str, Any]]:
        """With `keeps`, nothing is printed, and the rows are returned."""
        # A model's own numbers for boxes would mean nothing to the reader.
        kept, shown, has_boxes = [], "", isinstance(self._task, Detection)

        def stream(text: str) -> None:
            nonlocal shown
            if text.startswith(shown) and not text.endswith("\ufffd"):  # Half a character waits for the rest.
                console.stdout.print(console.printable(text[len(shown) :]), end="")
                shown = text

        def show(index: int, results: dict[str, Any], is_cut: bool) -> None:
            row = self._cells(index) | results
            if has_boxes and not keeps:
                row = row | {"answer": as_json(row["boxes"], "a box")}
            if keeps:
                kept.append(row)
            elif len(self._table) == 1 and not row["error"]:
                console.say(row["answer"].removeprefix(shown))
            elif not row["error"]:
                number = self.counts["answered"] + self.counts["errors"]
                remark = f"{row['confidence']:.0%}{', cut' if is_cut else ''}"
                console.say(f"{row['file'] or f'row {number}'}: {row['answer']} ({remark})")

        rows = range(len(self._table))
        self._answer(
            self._check(rows), rows, show, stream if streams and len(rows) == 1 and not has_boxes else None
        )
        return kept

    def to_file(self, path: Path, overwrite: bool) -> None:
        with open_sheet(path, self._added, self._settings(), self._options.encoding, overwrite) as sheet:
            self._review = sheet.review_column or self._review
            rest = sheet.take_up(self._questions(), self._review)
            self.counts["answered_before"] = len(self._table) - len(rest)
            if done := self.counts["answered_before"]:
                console.note(f"{path} already has {console.plural(done, 'answer')}.")
            self._answer(self._check(rest), rest, sheet.put)

    def _questions(self) -> list[Question]:
        examples, images = Examples(self._table, self._format), ImageIndex(self._options.cache_path)
        found = [
            Question(self._cells(index), inputs.subject_of(examples, index, images))
            for index in progress.track(range(len(examples)), "Checking photos")
        ]
        places = defaultdict(set)
        for question in found:
            places[question.cells["file"]].add(question.subject.place)
        for index, question in enumerate(found):
            name = question.cells["file"]
            if question.subject.place and (not name or len(places[name] - {None}) > 1):
                sources = examples[index].images
                found[index] = replace(question, is_embedded=bool(sources) and not name)
                question.cells["file"] = self._full_name(index, sources) if sources else name
        return found

    def _full_name(self, index: int, sources: list[ImageSource]) -> str:
        """For photos that have no name, or whose name another photo of the input has too."""
        paths, record = (
            [str(one.content) for one in sources if isinstance(one.content, Path)],
            self._table[index],
        )
        return "; ".join(paths) or f"{Path(record.file).name}, row {record.row}"

    def _cells(self, index: int) -> dict[str, Any]:
        return inputs.cells(self._table[index], self._image_column, [*self._added, self._review])

    def _parsed(self, reply: Reply) -> dict[str, Any]:
        row = Answer(answer=reply.answer, probabilities=reply.probabilities, scene=reply.scene)
        values = {} if reply.error else self._task.cells(row)
        return {inputs.task_column(name): values.get(name) for name in self._task.columns}

    def _check(self, rows: Sequence[int]) -> Split:
        examples = questions.as_questions(ChosenRows(self._table, rows), self._options, self._folder)
        return questions.checked(examples, self._tokenizer, self._options)

    def _settings(self) -> Settings:
        options, folder = self._options, self._folder
        saved = SavedAdapter.open(options.adapter_path) if options.adapter_path else None
        weights = saved and storage.digest_files([saved.weights_path])
        chosen = [getattr(options, name) for name in (*names_in(ProcessingOptions), "prompt", "quantize")]
        as_version_1 = storage.digest_values(folder.fingerprint, weights, chosen, self._format.saved)
        digest = storage.digest_values(
            (as_version_1, folder.settings_digest, saved and (saved.spec, saved.quantization)),
            (resolve_dtype(options.dtype), self._format.usual, self._task.name, self._task.classes),
        )
        return Settings(digest, as_version_1, options.answer_limit)

    def _answer(
        self,
        split: Split,
        rows: Sequence[int],
        write: Callable[[int, dict[str, Any], bool], None],
        on_text: Callable[[str], None] | None = None,
    ) -> None:
        """`split` holds `rows`. `write` gets each row's index, its results, and whether they were cut."""
        usable = split.stats.rows["index"].tolist()
        unusable = np.setdiff1d(np.arange(len(rows)), usable).tolist()
        faults = list(zip(unusable, split.stats.problems, strict=True))[::-1]
        if not (usable or self.counts["answered_before"]) and len({p.message for _, p in faults}) == 1:
            raise InputError(f"Nothing can be answered: {faults[0][1].message}")

        def emit(reply: Reply) -> None:
            cells = self._cells(rows[reply.index])
            self.counts["errors" if reply.error else "answered"] += 1
            if reply.error and len(self.errors) < _SHOWN_ERRORS:
                place = (
                    cells["file"] if len(cells) == 1 else str(split.examples.problem(reply.index, ""))[:-2]
                )
                self.errors.append(f"{place}: {reply.error}")
            confidence = (
                None if reply.log_probability is None else float(f"{math.exp(reply.log_probability):.4g}")
            )
            answer = None if reply.error else reply.answer
            outcome = {"answer": answer, "confidence": confidence, "error": reply.error or None}
            review = {self._review: "cut" if reply.is_cut else None}
            self.counts["cut"] += reply.is_cut
            write(rows[reply.index], outcome | self._parsed(reply) | review, reply.is_cut)

        def emit_faults_before(place: int) -> None:
            while faults and faults[-1][0] < place:
                index, problem = faults.pop()
                emit(Reply(index, error=problem.message))

        if usable:
            loader, memory = self._load(split, usable[0])
            done = 0

            def work() -> None:
                nonlocal done
                at_once, limit = memory.plan.strategy.answers_at_once, self._options.answer_limit
                found = questions.replies(
                    loader, usable[done:], limit, at_once, on_text=on_text, choices=self._task.choices
                )
                for reply in found if on_text else progress.track(found, "Answering", len(usable) - done):
                    emit_faults_before(reply.index)
                    emit(reply)
                    done += 1

            with host.staying_awake(), memory.in_force():
                memory.retrying(work)
        emit_faults_before(len(rows))

    def _load(self, split: Split, first: int) -> tuple[questions.TolerantLoader, MemoryManager]:
        options, group = self._options, ProcessGroup()
        require_room_for_weights(options, self._folder)
        inference = InferenceModel(options, self._folder, resident=False)
        loader = questions.TolerantLoader(split, inference.features, options.workers)
        objective = objective_class(options)(options, inference.model, inference.adapter, inference.scores)
        data = ValidatedData({"train": split}, DataHistory())
        planner = Planner.measure(options, objective, None, loader, data, group)
        planner.has_cache = False
        memory = MemoryManager(planner, planner.choose(), Log())
        if memory.plan.relative_time > 1:
            console.note(memory.plan.describe())
        with memory.in_force():
            promote_inexact_blocks(objective, loader, group, [first], memory.log)
        return loader, memory

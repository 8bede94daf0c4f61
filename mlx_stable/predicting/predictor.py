"""Checks every row, plans the memory, and answers in the order of the input."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from mlx_stable import console, progress, storage
from mlx_stable.adapters.files import SavedAdapter
from mlx_stable.config import Options, names_in
from mlx_stable.data.history import DataHistory
from mlx_stable.data.tables import ChosenRows, Table
from mlx_stable.data.values import as_json
from mlx_stable.errors import InputError
from mlx_stable.inference import questions
from mlx_stable.inference.model import InferenceModel
from mlx_stable.inference.questions import Reply
from mlx_stable.models.folder import ModelFolder
from mlx_stable.options import ProcessingOptions
from mlx_stable.predicting import inputs
from mlx_stable.predicting.answer_file import AnswerFile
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
        self.errors: list[str] = []
        """The first few."""
        self.counts = {"rows": len(table), "answered": 0, "errors": 0, "answered_before": 0}

    def to_terminal(self, streams: bool, keeps: bool) -> list[dict[str, Any]]:
        """With `keeps`, nothing is printed, and the rows are returned."""
        # A model's own numbers for boxes would mean nothing to the reader.
        kept, shown, has_boxes = [], "", isinstance(self._task, Detection)

        def stream(text: str) -> None:
            nonlocal shown
            if text.startswith(shown) and not text.endswith("\ufffd"):  # Half a character waits for the rest.
                console.stdout.print(console.printable(text[len(shown) :]), end="")
                shown = text

        def show(row: dict[str, Any]) -> None:
            if has_boxes and not keeps:
                row = row | {"answer": as_json(row["boxes"], "a box")}
            if keeps:
                kept.append(row)
            elif len(self._table) == 1 and not row["error"]:
                console.say(row["answer"].removeprefix(shown))
            elif not row["error"]:
                number = self.counts["answered"] + self.counts["errors"]
                console.say(f"{row['file'] or f'row {number}'}: {row['answer']} ({row['confidence']:.0%})")

        rows = range(len(self._table))
        self._answer(
            self._check(rows), rows, show, stream if streams and len(rows) == 1 and not has_boxes else None
        )
        return kept

    def to_file(self, path: Path, overwrite: bool) -> None:
        everything = range(len(self._table))
        own = dict.fromkeys(name for index in everything for name in self._cells(index))
        file = AnswerFile(path, own, self._added)
        with file.claimed(self._settings(), overwrite):
            written = Counter((file.key(row), bool(row.get("error"))) for row in file.rows())

            def take(index: int, failed: bool) -> bool:
                key = file.key(self._cells(index)), failed
                written[key] -= (is_there := written[key] > 0)
                return is_there

            rest = [index for index in everything if not take(index, False)] if written else everything
            split = self._check(rest)
            # A row that failed before stays where it is, unless it can now be answered.
            usable = set(split.stats.rows["index"].tolist()) if written else set()
            mended = {file.key(self._cells(rest[place])) for place in usable}
            file.drop(lambda row: bool(row.get("error")) and file.key(row) in mended)
            known = {p for p in range(len(rest)) if written and p not in usable and take(rest[p], True)}
            self.counts["answered_before"] = len(everything) - len(rest)
            if done := self.counts["answered_before"]:
                console.note(f"{path} already has {console.plural(done, 'answer')}.")
            self._answer(split, rest, file.append, known=known)

    def _cells(self, index: int) -> dict[str, Any]:
        return inputs.cells(self._table[index], self._image_column, self._added)

    def _parsed(self, reply: Reply) -> dict[str, Any]:
        row = Answer(answer=reply.answer, probabilities=reply.probabilities, scene=reply.scene)
        values = {} if reply.error else self._task.cells(row)
        return {inputs.task_column(name): values.get(name) for name in self._task.columns}

    def _check(self, rows: Sequence[int]) -> Split:
        examples = questions.as_questions(ChosenRows(self._table, rows), self._options, self._folder)
        return questions.checked(examples, self._tokenizer, self._options)

    def _settings(self) -> str:
        options = self._options
        adapter = options.adapter_path and storage.digest_files(
            [SavedAdapter.open(options.adapter_path).weights_path]
        )
        chosen = [getattr(options, name) for name in (*names_in(ProcessingOptions), "prompt", "quantize")]
        return storage.digest_values(self._folder.fingerprint, adapter, chosen, self._format.saved)

    def _answer(
        self,
        split: Split,
        rows: Sequence[int],
        write: Callable[[dict[str, Any]], None],
        on_text: Callable[[str], None] | None = None,
        known: Sequence[int] | set[int] = (),
    ) -> None:
        """`split` holds `rows`. The errors at the places in `known` are counted, and not written again."""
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
            if reply.index not in known:
                outcome = {"answer": answer, "confidence": confidence, "error": reply.error or None}
                write(cells | outcome | self._parsed(reply))

        def emit_faults_before(place: int) -> None:
            while faults and faults[-1][0] < place:
                index, problem = faults.pop()
                emit(Reply(index, error=problem.message))

        if usable:
            loader, memory = self._load(split, usable[0])
            done = 0

            def work() -> None:
                nonlocal done
                at_once, limit = memory.plan.strategy.answers_at_once, self._options.max_new_tokens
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

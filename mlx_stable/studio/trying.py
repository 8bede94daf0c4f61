"""The Try screen: `predict`'s row for a photo that is dropped in, and the commands that use an adapter."""

import base64
from contextlib import closing
from dataclasses import dataclass

from mlx_stable.core.errors import Cancelled, InputError
from mlx_stable.data.example import ImageSource
from mlx_stable.evaluation.reviewing import reviewer_for
from mlx_stable.predict.layout import Layout
from mlx_stable.studio import pictures
from mlx_stable.studio.answer_file import AnswerFile
from mlx_stable.studio.background import suggestion
from mlx_stable.studio.errors import Conflict
from mlx_stable.studio.grid import Json
from mlx_stable.studio.kinds import Kind
from mlx_stable.studio.model import BASE_MODEL, MUST_WAIT, Model
from mlx_stable.studio.runs import Run, Runs, spelled

_PREVIEW_SIDE = 1280


@dataclass
class Trial:
    answers: AnswerFile
    runs: Runs
    model: Model

    def overview(self, name: str | None) -> Json:
        kind, must_wait = self.answers.kind, self.model.must_wait
        run = self.runs.chosen(name, kind)
        if kind is None:
            message = "Choose what to learn first, on the Label screen."
        elif must_wait:
            message = MUST_WAIT
        else:
            message = (
                f"{run.name} answers." if run else f"Nothing is trained yet, so the {BASE_MODEL} answers."
            )
        return {
            "run": run and run.name,
            "runs": [one.name for one in self.runs.usable(kind)],
            "can_answer": bool(kind) and not must_wait,
            "message": message,
            "commands": _commands(run) if run else [],
        }

    def answer(self, name: str | None, content: bytes) -> Json:
        kind = self.answers.require_kind()
        if self.model.must_wait:
            raise Conflict(MUST_WAIT)
        run = self.runs.chosen(name, kind)
        preview = pictures.as_jpeg(ImageSource("This file", content), _PREVIEW_SIDE)
        try:
            found = self.model.submit(lambda: self._answer(run, kind, content)).result()
        except Cancelled:
            raise Conflict("The answer was given up, since the model had to stop. Try again later.") from None
        image = f"data:image/jpeg;base64,{base64.b64encode(preview).decode()}"
        return {"run": run and run.name, "image": image, **found}

    def _answer(self, run: Run | None, kind: Kind, content: bytes) -> Json:
        answerer = self.model.adapted(run.path, kind) if run else self.model.base(kind)
        session, task = answerer.session, answerer.task
        reviewer = reviewer_for(session, task)
        split = answerer.checked([{"image": content, "question": answerer.question}])
        for problem in split.stats.problems:
            raise InputError(f"This photo cannot be answered: {problem.message}")
        # A photo that is only tried is no part of the data, so nothing of it stays on disk.
        answers = answerer.answer(split, reviewer.familiarity is not None)
        with session.features.bypassing_cache(), closing(answers):
            answer = next(answers)
        if answer.error:
            raise InputError(f"This photo cannot be answered: {answer.error}")
        review, entry = reviewer.review(answer), suggestion(kind, task, answer, BASE_MODEL)
        row = Layout(task, reviewer.columns, ()).of_answer(answer, review).cells
        ranked = sorted(answer.probabilities.items(), key=lambda pair: -pair[1])
        return {
            "answer": None if entry.answer is None else kind.shown(entry.answer),
            "text": answer.answer if entry.answer is None else kind.text(entry.answer),
            "confidence": row.get("calibrated_confidence") or (ranked[0][1] if ranked else row["confidence"]),
            "note": review.words,
            "doubtful": entry.doubtful,
            "probabilities": [{"name": name, "probability": share} for name, share in ranked] or None,
            "row": row,
        }


def _commands(run: Run) -> list[Json]:
    adapter = ["--adapter-path", run.path]
    commands = {
        "Answer for a folder of new photos": [
            "predict",
            *adapter,
            "new-photos/",
            "--output-path",
            "answers.csv",
        ],
        "Let other programs call it": ["serve", *adapter],
        "Export a model that stands alone": [
            "export",
            *adapter,
            "--format",
            "merged",
            "--output-path",
            "my-model",
        ],
    }
    return [{"title": title, "command": spelled(words)} for title, words in commands.items()]

"""How many requests fit in memory at once. They are not known ahead, so a made-up one is planned for."""

import io
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from PIL import Image

from mlx_stable.core import events
from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.core.wording import gigabytes
from mlx_stable.memory.footprint import Workload
from mlx_stable.memory.planner import Planner
from mlx_stable.memory.scaled import ScaledFootprint
from mlx_stable.processing.split import Split
from mlx_stable.serve.refusal import Refusal
from mlx_stable.serve.served import Checked, Message, Question, Served
from mlx_stable.session.shared_base import SharedBase

MOST_ROWS = 8
"""Up to here a step costs a GPU little more than one row's, and each row added slows all the answers."""
_SAMPLE_SIDE = 1024


class Capacity:
    def __init__(self, base: SharedBase, served: Sequence[Served]) -> None:
        """Plans for the adapter whose usual request is longest. Make it on the model's thread."""
        samples = {one.session: _sample(one) for one in served}
        session = max(samples, key=lambda one: samples[one].stats.rows["tokens"][0] + one.answer_limit)
        base.switch_to(session)
        work = Workload(session.loader(samples[session]), session.answer_limit)
        session.adopt_plan(planner := Planner(work, session.options, session.group))
        self._memory, self._footprint = session.memory, planner.footprint
        plan = self._memory.plan
        if plan.relative_time > 1:
            events.note(plan.describe())
        self._room = max(plan.budget_bytes, plan.planned_bytes)
        if plan.limit_bytes is not None:  # A request may be larger than the sample, and use all the room.
            self._memory.plan = replace(plan, limit_bytes=plan.limit_bytes + self._room - plan.planned_bytes)
        session.features.images_at_once = 1
        row = samples[session].tokenize(0).with_answer([])
        usual = Checked(samples[session], row, session.answer_limit, None)
        fitting = (count for count in range(MOST_ROWS, 1, -1) if self.fits(usual, [usual] * (count - 1)))
        self.usual_rows = next(fitting, 1)
        """How many requests like the sample fit at once."""

    def in_force(self) -> AbstractContextManager[None]:
        """Loads the decoder, and bounds MLX's queue and its spare buffers."""
        return self._memory.in_force()

    def fits(self, new: Checked, running: Sequence[Checked]) -> bool:
        return self._peak(new, running) <= self._room

    def require_room(self, new: Checked) -> None:
        """Refuse a request that does not fit even alone, since a Mac would swap for minutes."""
        if (peak := self._peak(new, ())) > self._room:
            raise Refusal(
                400,
                f"A prompt of {new.prompt_tokens:,} tokens with an answer of up to {new.limit:,} needs about "
                f"{gigabytes(peak)} of memory, and {gigabytes(self._room)} is safe to use. Send less text or "
                "smaller images, or lower max_tokens. The server's --max-image-tokens shrinks images, and "
                "its --max-memory-gb raises the limit.",
                "messages",
                "context_length_exceeded",
            )

    def _peak(self, new: Checked, running: Sequence[Checked]) -> int:
        width = max(one.most_tokens for one in (new, *running))
        strategy = replace(self._memory.plan.strategy.without_extras(), answers_at_once=len(running) + 1)
        return ScaledFootprint(self._footprint, new.prompt_tokens, new.row.images, width).peak(strategy).total


def _sample(served: Served) -> Split:
    """A blank photo with a short question, as many times as there are rows."""
    Image.new("RGB", (_SAMPLE_SIDE, _SAMPLE_SIDE)).save(photo := io.BytesIO(), "JPEG")
    images = [photo.getvalue()] if served.tokenizer.takes_images else []
    try:
        return served.split_of(Question([Message("user", [*images, "What does this show?"])]), MOST_ROWS)
    except BadRow as error:
        raise InputError(f"{served.name} cannot answer about a photo: {error}") from error

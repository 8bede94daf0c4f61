"""Which photos a page of the grid has, and each photo as the page gets it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from mlx_stable.core.wording import excerpt
from mlx_stable.studio.answer_file import AnswerFile
from mlx_stable.studio.classifier import Classifier
from mlx_stable.studio.entries import BLANK, CONFIRMED, EDITED, SKIPPED, Entry
from mlx_stable.studio.errors import NotFound
from mlx_stable.studio.photos import Photo

Json = dict[str, Any]
"""A reply to the page."""
Show = Literal["todo", "confirmed", "skipped", "all"]
_Item = TypeVar("_Item")

PAGE_SIZE = 12
_LONGEST_TEXT = 200
_NOTHING = {
    "todo": "Every photo has been seen to. Go on to Train, or add photos and start the studio again.",
    "confirmed": "No answer is confirmed yet. Give some under To do.",
    "skipped": "No photo is skipped.",
    "all": "There are no photos.",
}


def paged(items: Sequence[_Item], page: int, size: int) -> tuple[Sequence[_Item], Json]:
    """A page's items, and its place. A page beyond the end is the last one."""
    pages = max(math.ceil(len(items) / size), 1)
    page = min(page, pages)
    return items[(page - 1) * size : page * size], {"page": page, "pages": pages, "total": len(items)}


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


@dataclass
class Grid:
    answers: AnswerFile
    classifier: Classifier
    faults: Mapping[str, str]
    """Why a photo cannot be read."""

    def photo(self, key: str) -> Photo:
        if (photo := self.answers.photos.get(key)) is None:
            raise NotFound("This photo is not in the data. Reload the page.")
        return photo

    def entry(self, key: str) -> Entry:
        """The photo's entry, or else the classifier's suggestion."""
        entry = self.answers[key]
        return self.classifier.suggestions.get(key, entry) if entry.is_open else entry

    def refit(self) -> None:
        if self.answers.kind and self.answers.kind.uses_classifier:
            self.classifier.refit({key: entry.answer for key, entry in self.answers.confirmed().items()})

    def ordered(self, show: Show, name: str | None) -> list[str]:
        """The photos to show. With a class's `name`, only those whose answer has it."""
        kind = self.answers.kind
        found = {key: self.entry(key) for key in self.answers.photos}
        if name and kind:
            found = {
                k: e for k, e in found.items() if e.answer is not None and name in kind.classes_in(e.answer)
            }
        if show == "all":
            return list(found)
        if show != "todo":
            return sorted(
                (key for key in found if found[key].status == show), key=lambda key: -found[key].turn
            )
        # Ids are hashes, so their order mixes the photos, and the first pages show most classes.
        keys = sorted(found) if kind and kind.uses_classifier else found
        todo = (key for key in keys if found[key].status not in (CONFIRMED, SKIPPED))
        return sorted(todo, key=lambda key: self._urgency(key, found[key]))

    def _urgency(self, key: str, entry: Entry) -> tuple[int, float]:
        """Unfinished edits come first, then the least sure. Last come photos that cannot be read."""
        if entry.status == EDITED:
            return 0, -entry.turn
        if key in self.faults:
            return 3, 0
        return (2, 0) if entry == BLANK else (1, entry.confidence or 0)

    def nothing(self, show: Show, name: str | None) -> str:
        return f"No photo here has the class {excerpt(name)}." if name else _NOTHING[show]

    def describe(self, key: str) -> Json:
        photo = self.photo(key)
        with self.answers.lock:
            entry = self.entry(key)
            revision = self.answers.revisions[key]
            kind = self.answers.kind if entry.answer is not None else None
        return {
            "id": key,
            "name": photo.name,
            "thumbnail": f"/images/{key}?size=small",
            "image": f"/images/{key}?size=large",
            "more_images": [f"/images/{key}?size=large&number={n}" for n in range(1, len(photo.images))],
            "question": photo.question or None,
            "answer": kind.shown(entry.answer) if kind else None,
            "text": shortened(kind.text(entry.answer)) if kind else "",
            "status": entry.status,
            "source": entry.source,
            "confidence": entry.confidence,
            "doubtful": entry.doubtful,
            "note": self.faults.get(key, entry.note),
            "revision": revision,
        }

"""One pass over every row before training: it finds all problems, and measures what batching needs."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from mlx_stable import console, storage
from mlx_stable.data.dataset import Examples
from mlx_stable.data.image_index import CheckedImage, ImageIndex
from mlx_stable.errors import BadRow, Problem
from mlx_stable.pipeline.loader import in_batches
from mlx_stable.pipeline.tokens import RowTokenizer, TokenizedRow

_ROW = np.dtype(
    [
        ("index", "i4"),
        ("tokens", "i4"),
        ("supervised", "i4"),
        ("images", "i4"),
        ("tiles", "i4"),
        ("group", "u8"),
        ("content", "u8"),
    ]
)
_IMAGE = np.dtype([("index", "i4"), ("height", "i4"), ("width", "i4"), ("content", "u8")])
_CHUNK = 16


@dataclass
class Survey:
    total: int
    rows: np.ndarray
    """A `_ROW` for each usable row. Rows with the same images have the same `group`."""
    images: np.ndarray
    """An `_IMAGE` for each use of an image."""
    problems: list[Problem]
    warnings: list[Problem]
    supervised_ids: set[int]

    @property
    def fingerprint(self) -> str:
        return storage.digest(self.rows["content"].tobytes())


@dataclass
class _Findings:
    rows: list[tuple[int, ...]] = field(default_factory=list)
    images: list[tuple[int, ...]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    remarks: list[tuple[int, str]] = field(default_factory=list)
    supervised_ids: set[int] = field(default_factory=set)


def survey(examples: Examples, images: ImageIndex, tokenizer: RowTokenizer | None, workers: int) -> Survey:
    """Without a tokenizer, only the rows' form and their images are checked."""

    def inspect(indices: list[int]) -> _Findings:
        found = _Findings()
        for index in indices:
            try:
                example = examples[index]
                checked = [images.check(source) for source in example.images]
                row = tokenizer.tokenize(example, checked) if tokenizer else None
            except BadRow as error:
                found.problems.append(examples.problem(index, str(error)))
                continue
            found.remarks += [(index, remark) for remark in example.remarks]
            _measure(found, index, checked, row)
        return found

    result = Survey(len(examples), np.empty(0, _ROW), np.empty(0, _IMAGE), [], [], set())
    rows, pictures = [result.rows], [result.images]
    remarks: Counter[str] = Counter()
    first_rows: dict[str, int] = {}
    chunks = in_batches(range(len(examples)), _CHUNK)
    with ThreadPoolExecutor(max(workers, 1)) as pool, console.progress("Checking", len(examples)) as advance:
        for window in in_batches(range(0, len(examples), _CHUNK), 4 * max(workers, 1)):
            for found in pool.map(inspect, [next(chunks) for _ in window]):
                rows.append(np.array(found.rows, _ROW))
                pictures.append(np.array(found.images, _IMAGE))
                result.problems += found.problems
                result.supervised_ids |= found.supervised_ids
                for index, remark in found.remarks:
                    remarks[remark] += 1
                    first_rows.setdefault(remark, index)
                advance(len(found.rows) + len(found.problems))
    result.rows, result.images = np.concatenate(rows), np.concatenate(pictures)
    for remark, count in remarks.items():
        others = f" The same goes for {console.plural(count - 1, 'more row')}." if count > 1 else ""
        result.warnings.append(examples.problem(first_rows[remark], remark + others))
    return result


def _measure(found: _Findings, index: int, images: list[CheckedImage], row: TokenizedRow | None) -> None:
    digests = [image.digest for image in images]
    found.images += [(index, *image.size, _short(image.digest)) for image in images]
    group = _short(storage.digest_values(digests or index))
    if row is None:
        found.rows.append((index, 0, 0, len(images), 0, group, 0))
        return
    content = _short(
        storage.digest(row.token_ids.tobytes() + row.supervised.tobytes() + "".join(digests).encode())
    )
    tiles = sum(placed.plan.tiles for placed in row.images)
    found.rows.append(
        (index, len(row.token_ids), int(row.supervised.sum()), len(row.images), tiles, group, content)
    )
    found.supervised_ids.update(row.token_ids[row.supervised].tolist())
    if row.cut_tokens:
        lost = "whole images and the end of the chat" if row.cut_images else "the end of an answer"
        found.remarks.append((index, f"truncation cuts off {lost}. Raise --max-seq-length to keep it."))


def _short(digest: str) -> int:
    return int(digest[:16], 16)

"""Remembers what checking a table found, so that a later run on the same data starts at once."""

from collections.abc import Iterable
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from itertools import chain, starmap
from pathlib import Path

from mlx_stable.core import events, storage
from mlx_stable.core.errors import BadRow
from mlx_stable.data.dataset import Examples
from mlx_stable.data.image_index import ImageIndex
from mlx_stable.processing.disk_cache import DiskCache
from mlx_stable.processing.stats import DatasetStats, collect_stats
from mlx_stable.processing.tokens import RowTokenizer

_CAPACITY_BYTES = 500e6


def cached_stats(
    examples: Examples, images: ImageIndex, tokenizer: RowTokenizer | None, workers: int, cache_dir: Path
) -> DatasetStats:
    """`collect_stats`, cached. Data with problems is checked anew each time, as the cause may be gone."""
    entries, row_format = DiskCache(cache_dir / "checks", _CAPACITY_BYTES, ".rows"), examples.row_format
    layout = [getattr(row_format, field.name) for field in fields(row_format) if field.name != "locator"]
    key = storage.digest_values(
        examples.table.digest, layout, row_format.locator.settings, tokenizer and tokenizer.settings, _code()
    )

    def contents(names: Iterable[tuple[str, Path]]) -> str | None:
        try:
            sources = chain.from_iterable(starmap(row_format.locator.locate, names))
            return storage.digest_values([images.check(source).digest for source in sources])
        except BadRow:
            return None

    with row_format.locator.remembering() as named:
        if entry := entries.read_entry(key):
            names = [(text, Path(folder)) for text, folder in entry[0]["names"]]
            if contents(events.track(names, "Checking images", len(names))) == entry[0]["contents"]:
                return DatasetStats.from_entry(*entry)
        check = images.remembering()
        stats = collect_stats(examples, check, tokenizer, workers)
    if examples.table.digest and not stats.problems:
        header, values = stats.to_entry()
        header["names"] = [(text, str(folder)) for text, folder in named]
        header["contents"] = storage.digest_values([check(one).digest for one in chain(*named.values())])
        entries.write_entry(key, header, values)
    return stats


@cache
def _code() -> tuple[str, ...]:
    """The versions of our code and its libraries. Any change to them makes the entries stale."""
    ours = storage.digest_files(sorted(Path(__file__).parents[1].rglob("*.py")))
    return ours, *map(version, ("transformers", "tokenizers", "mlx-vlm", "pillow"))

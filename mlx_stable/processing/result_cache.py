"""Small results that are slow to compute: reference scores, answers, measurements. Runs share them."""

import json
from functools import cached_property
from importlib.metadata import version
from typing import Any

from mlx_stable import __version__
from mlx_stable.core import storage
from mlx_stable.core.config import Options
from mlx_stable.core.lookup_table import LookupTable
from mlx_stable.models import fast_paths, ops
from mlx_stable.models.precision import device_name
from mlx_stable.processing.features import FeatureSource
from mlx_stable.processing.prefixes import PREFIX_VERSION
from mlx_stable.processing.tokens import TokenizedRow


class ResultCache:
    """A result is JSON, under a key that covers the base model and the code that runs it."""

    def __init__(self, features: FeatureSource, options: Options) -> None:
        """With --no-feature-cache, results last only for this run."""
        self._features = features
        self._path = None if options.no_feature_cache else options.cache_path / "results-v1.sqlite"

    @cached_property
    def _table(self) -> LookupTable:
        return LookupTable(self._path, "results", "value TEXT", "nothing is reused from earlier runs")

    @cached_property
    def _code(self) -> tuple[object, ...]:
        return __version__, PREFIX_VERSION, device_name(), version("mlx"), ops.takes_cpu_routes()

    def key(self, *subject: object) -> str:
        off = sorted(fast_paths.turned_off())
        return storage.digest_values(self._code, off, self._features.weights_key, subject)

    def row_key(self, row: TokenizedRow, *subject: object) -> str:
        """The key of a result that depends on a row, and so on which blocks run in float32."""
        return self.key(
            sorted(self._features.model.precision.promoted),
            [(one.token_ids.tobytes(), one.supervised.tobytes(), one.answer_starts) for one in row.sequences],
            [self._features.key(placed) for placed in row.images],
            [storage.digest(value.tobytes()) for value in row.extras.values()],
            subject,
        )

    def get(self, key: str) -> Any:
        found = self._table.get(key)
        return found and json.loads(found[0])

    def put(self, key: str, value: Any) -> None:
        self._table.put(key, json.dumps(value))

"""Rows' scores under fixed weights, such as DPO's reference. Runs share the cache."""

from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np

from mlx_stable.core import storage
from mlx_stable.core.lookup_table import LookupTable
from mlx_stable.models.precision import device_name
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.features import FeatureSource
from mlx_stable.processing.prefixes import PREFIX_VERSION


class ScoreCache:
    def __init__(self, features: FeatureSource, folder: Path | None) -> None:
        """With no `folder`, scores last only for this run."""
        self._features, self._folder = features, folder

    @cached_property
    def _table(self) -> LookupTable:
        path = self._folder and self._folder / "scores-v1.sqlite"
        return LookupTable(path, "scores", "scores BLOB", "reference scores are computed in every run")

    @cached_property
    def _kernels(self) -> tuple[object, ...]:
        """Part of each key, since other kernels would round the scores differently."""
        return PREFIX_VERSION, device_name(), version("mlx")

    def get(self, adapter_key: str, row: Batch, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """The float32 scores of a one-row batch."""
        features = self._features
        key = storage.digest_values(
            (self._kernels, features.decoder_key(), adapter_key, row.prefixes is not None),
            [(one.token_ids.tobytes(), one.supervised.tobytes(), one.answer_starts) for one in row.sequences],
            [features.key(placed) for placed in row.rows[0].images],
            [storage.digest(value.tobytes()) for value in row.rows[0].extras.values()],
        )
        if known := self._table.get(key):
            return np.frombuffer(known[0], np.float32)
        scores = compute().ravel()
        # A traced or widened pass does not use the precision that training does.
        if np.isfinite(scores).all() and features.model.precision.is_usual:
            self._table.put(key, scores.tobytes())
        return scores

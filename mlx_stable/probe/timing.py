"""The probe's measurements: the real step on a resident batch, then behind the real loader."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from mlx_stable.core import events, ownership
from mlx_stable.probe import device, flops
from mlx_stable.processing.batch import Batch
from mlx_stable.processing.feature_cache import FeatureCache
from mlx_stable.processing.features import FeatureSource
from mlx_stable.processing.sampler import Sampler
from mlx_stable.processing.stopwatch import DATA_STAGES
from mlx_stable.training.trainer import Trainer
from mlx_stable.training.update import Update

_CANDIDATE_UPDATES = 500


@dataclass
class Phase:
    """The seconds per update in one phase of the probe, without warm-up."""

    seconds: list[float] = field(default_factory=list)
    """One mean for each repeat."""
    waits: list[float] = field(default_factory=list)
    data_seconds: list[float] = field(default_factory=list)
    stages: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    images_encoded: float = 0.0


@dataclass
class Timings:
    same_batch: Phase | None
    first_epoch: Phase
    cached: Phase | None
    """None when there is no feature cache, or nothing to keep in it."""
    step_flops: float
    image_flops: float
    gpu_samples: list[float]


class _ColdCache(FeatureCache):
    """A cache that always misses until `warm` is set, so that a few rows can imitate a first epoch."""

    warm = False

    def read_entry(self, key: str) -> tuple[dict[str, Any], memoryview] | None:
        return super().read_entry(key) if self.warm else None

    def entry_bytes(self, key: str) -> int:
        return super().entry_bytes(key) if self.warm else 0


def measure(trainer: Trainer, same_batch: bool) -> Timings:
    options, repeats = trainer.options, trainer.options.probe_repeats
    loader, features = trainer.frozen_loader.in_epoch(0), trainer.loader.features
    # Batches arrive from the workers in bursts, so a repeat covers a whole burst.
    burst = max(options.workers // options.gradient_accumulation_steps, 1)
    steps = math.ceil(options.probe_steps / burst) * burst
    schedule = _typical_updates(trainer.sampler, burst + steps * repeats)
    has_cache = features.cache is not None and len(loader.split.stats.images) > 0
    total = 1 + same_batch * steps * repeats + (1 + has_cache) * len(schedule)
    parent = options.cache_path if options.cache_path.is_dir() else Path(tempfile.gettempdir())
    with ownership.scratch_folder(parent) as scratch, events.phase("Timing updates", total) as bar:

        def run(update: Update) -> None:
            trainer.step(trainer.state, update)
            bar.advance()

        def stream() -> Phase:
            # Cycle the schedule, so that the workers stay as busy at the end as in a real run.
            with closing(loader.prefetch_updates(cycle(schedule), trainer.own_batches)) as fetched:
                updates = (Update(rows, own, loader) for rows, own in fetched)
                for update in islice(updates, burst):
                    run(update)
                return _time(run, updates, features, repeats, steps)

        features.cache = cache = _ColdCache(scratch, math.inf) if has_cache else None
        resident = ResidentUpdate(schedule[0], map(loader.fetch, trainer.own_batches(schedule[0])), loader)
        run(resident)
        replayed = _time(run, repeat(resident), features, repeats, steps) if same_batch else None
        with device.sampling_gpu() as gpu_samples:
            first_epoch, cached = stream(), None
            if cache:
                cache.warm = True
                cached = stream()
    model = trainer.model
    towers = [model.tower_work(placed.plan) for b in resident.kept for row in b.rows for placed in row.images]
    image_flops = np.mean([flops.tower_flops(model, tower) for tower in towers if tower] or [0])
    step_flops = sum(flops.step_flops(model, trainer.adapter, batch) for batch in resident.kept)
    return Timings(replayed, first_epoch, cached, step_flops, float(image_flops), gpu_samples)


class ResidentUpdate(Update):
    """An update that keeps its batches on the device, so that repeating it times only compute."""

    kept: Sequence[Batch] = ()

    def batches(self, rows_at_once: int, frozen_rows_at_once: int | None = None) -> Iterator[Batch]:
        self.kept = self.kept or list(super().batches(rows_at_once, frozen_rows_at_once))
        return (replace(batch, loss_inputs=self.loss_inputs) for batch in self.kept)


def _typical_updates(sampler: Sampler, count: int) -> list[list[int]]:
    """Updates of the first epoch, nearest the median size first, so that their shapes are similar."""
    candidates = list(islice(sampler.updates(), min(sampler.updates_per_epoch, _CANDIDATE_UPDATES)))
    sizes = np.array([sampler.lengths[np.searchsorted(sampler.rows, rows)].sum() for rows in candidates])
    distances = np.abs(sizes - np.percentile(sizes, 50, method="higher"))
    nearest = [at for at in np.argsort(distances, kind="stable") if distances[at] <= 0.2 * np.median(sizes)]
    return [candidates[at] for at in islice(cycle(nearest), count)]


def _time(
    run: Callable[[Update], None],
    updates: Iterator[Update],
    features: FeatureSource,
    repeats: int,
    steps: int,
) -> Phase:
    phase, stopwatch, encoded = Phase(), features.stopwatch, features.encoded
    stopwatch.take()
    for _ in range(repeats):
        started = stopwatch.clock()
        for update in islice(updates, steps):
            run(update)
        phase.seconds.append((stopwatch.clock() - started) / steps)
        stages = stopwatch.take()
        phase.waits.append(stages["wait"] / steps)
        phase.data_seconds.append(sum(stages[name] for name in DATA_STAGES) / steps)
        for name, seconds in stages.items():
            phase.stages[name] += seconds / (repeats * steps)
    phase.images_encoded = (features.encoded - encoded) / (repeats * steps)
    return phase

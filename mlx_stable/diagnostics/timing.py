"""The probe's measurements: the real step on a resident batch, then behind the real loader."""

import math
import tempfile
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_stable.diagnostics import device
from mlx_stable.pipeline.batch import Batch, collate
from mlx_stable.pipeline.feature_cache import FeatureCache, StoredFeatures
from mlx_stable.pipeline.stopwatch import DATA_STAGES
from mlx_stable.training.job import Job

_CANDIDATE_UPDATES = 500


@dataclass
class Phase:
    """Seconds for each update, without warm-up."""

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
    """Misses until it is `warm`, so that few rows can stand for a first epoch."""

    warm = False

    def read(self, key: str) -> StoredFeatures | None:
        return super().read(key) if self.warm else None


def measure(job: Job, same_batch: bool) -> Timings:
    options, features = job.options, job.bench.features
    # Batches arrive from the workers in bursts, so a repeat covers a whole burst.
    burst = max(options.workers // options.gradient_accumulation_steps, 1)
    steps = math.ceil(options.probe_steps / burst) * burst
    updates = _typical_updates(job, burst + steps * options.probe_repeats)
    with tempfile.TemporaryDirectory(
        dir=options.cache_path if options.cache_path.is_dir() else None
    ) as scratch:
        has_cache = features.cache is not None and len(job.step.survey.images) > 0
        features.cache = cache = _ColdCache(Path(scratch), math.inf) if has_cache else None
        resident = [job.loader.load(indices) for indices in job.batches(updates[0])]
        job.step(job.initial_state(), updates[0], resident)
        replayed = _replay(job, updates[0], resident, steps) if same_batch else None
        with device.sampling_gpu() as gpu_samples:
            first_epoch, cached = _stream(job, updates, burst, steps), None
            if cache:
                cache.warm = True
                cached = _stream(job, updates, burst, steps)
    towers = [job.model.tower_work(placed.plan) for b in resident for row in b.rows for placed in row.images]
    image_flops = np.mean([job.cost.tower_flops(tower) for tower in towers if tower] or [0])
    step_flops = sum(_flops(job, batch) for batch in resident)
    return Timings(replayed, first_epoch, cached, step_flops, float(image_flops), gpu_samples)


def _typical_updates(job: Job, count: int) -> list[list[int]]:
    """Real updates of the first epoch, those nearest the median size first, so that all have like shapes."""
    candidates = list(islice(job.order.updates(), min(job.order.updates_per_epoch, _CANDIDATE_UPDATES)))
    sizes = np.array([job.order.lengths[np.searchsorted(job.order.rows, rows)].sum() for rows in candidates])
    distances = np.abs(sizes - np.percentile(sizes, 50, method="higher"))
    nearest = [at for at in np.argsort(distances, kind="stable") if distances[at] <= 0.2 * np.median(sizes)]
    return [candidates[at].tolist() for at in islice(cycle(nearest), count)]


def _replay(job: Job, rows: list[int], batches: list[Batch], steps: int) -> Phase:
    phase, state, clock = Phase(), job.initial_state(), job.bench.stopwatch.clock
    for _ in range(job.options.probe_repeats):
        started = clock()
        for _ in range(steps):
            job.step(state, rows, batches)
        phase.seconds.append((clock() - started) / steps)
    return phase


def _stream(job: Job, updates: list[list[int]], warm_up: int, steps: int) -> Phase:
    phase, state, stopwatch, features = Phase(), job.initial_state(), job.bench.stopwatch, job.bench.features
    own = [batch for rows in updates for batch in job.batches(rows)]
    remaining, timed = iter(updates), len(updates) - warm_up
    # Endless, so that the workers are as busy at the end as they are in a real run.
    with closing(job.loader.prefetch(cycle(own))) as fetched:

        def run(count: int) -> None:
            for rows in islice(remaining, count):
                job.step(state, rows, map(job.loader.assemble, islice(fetched, len(job.batches(rows)))))

        run(warm_up)
        stopwatch.take()
        encoded = features.encoded
        for _ in range(job.options.probe_repeats):
            started = stopwatch.clock()
            run(steps)
            phase.seconds.append((stopwatch.clock() - started) / steps)
            stages = stopwatch.take()
            phase.waits.append(stages["wait"] / steps)
            phase.data_seconds.append(sum(stages[name] for name in DATA_STAGES) / steps)
            for name, seconds in stages.items():
                phase.stages[name] += seconds / timed
    phase.images_encoded = (features.encoded - encoded) / timed
    return phase


def _flops(job: Job, batch: Batch) -> float:
    inputs = collate(job.model, batch)
    rows, length = inputs["sources"].shape
    computed = inputs["cells"].size if "cells" in inputs else rows * length
    images = sum(len(row.images) for row in batch.sequences)
    return job.cost.step_flops(computed, (rows, length), int(mx.sum(inputs["target_weights"])), images)

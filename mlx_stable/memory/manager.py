"""Carries out a plan, and steps down to a smaller plan if memory runs short."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlx_stable.core import device_errors, events
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import gigabytes
from mlx_stable.memory.plan import Plan
from mlx_stable.memory.planner import Planner
from mlx_stable.models import fast_paths
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.sampler import in_batches

_LEAST_SPARE_BYTES = 256 * 2**20

_Result = TypeVar("_Result")


@dataclass
class MemoryManager:
    planner: Planner
    plan: Plan
    peak_bytes: int = field(default=0, init=False)
    """The peak under earlier plans."""
    planned_bytes: int = field(default=0, init=False)
    _earlier_limits: list[int] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._batch_images()

    @property
    def rows_at_once(self) -> int:
        return self.plan.strategy.rows_at_once

    def peak_so_far(self) -> int:
        return max(self.peak_bytes, mx.get_peak_memory())

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Applies the plan's limits. If images are encoded first, the decoder waits for `load_decoder`."""
        model, plan = self.planner.footprint.model, self.plan
        if plan.strategy.encodes_first:
            model.weights.keep(model.visual_modules if plan.strategy.keeps_tower else [])
        spare = min((plan.budget_bytes - plan.planned_bytes) // 2, plan.planned_bytes)
        with ExitStack() as undo, device_errors.explained():
            # MLX's cache of spare buffers would otherwise grow with each new shape.
            undo.callback(mx.set_cache_limit, mx.set_cache_limit(max(spare, _LEAST_SPARE_BYTES)))
            undo.callback(self._restore_the_limit, len(self._earlier_limits))
            self._limit_the_queue()
            if self.planner.options.wired_memory:
                _wire(plan.planned_bytes, undo)
            mx.reset_peak_memory()
            if not plan.strategy.encodes_first:
                self.load_decoder()
            yield

    def encode_first(self, work: Iterable[tuple[Loader, list[int]]]) -> None:
        """If the plan says so, put these rows' images in the cache, then swap the tower for the decoder."""
        if not self.plan.strategy.encodes_first:
            return
        for loader, rows in work:
            stats = loader.split.stats.rows[np.isin(loader.split.stats.rows["index"], rows)]
            with_images = stats[stats["images"] > 0]
            distinct = with_images["index"][np.sort(np.unique(with_images["group"], return_index=True)[1])]
            batches = loader.prefetch(in_batches(distinct.tolist(), self.plan.strategy.images_at_once))
            with closing(batches), events.phase("Encoding images", len(distinct)) as bar:
                for fetched in batches:
                    if not (loader.features.cache and loader.features.cache.is_accepting):
                        break
                    bar.advance(len(loader.assemble(fetched).rows))
        self.load_decoder()

    def load_decoder(self) -> None:
        footprint, strategy = self.planner.footprint, self.plan.strategy
        model = footprint.model
        decoder = [module for part in footprint.parts[strategy.parts_on_disk :] for module in part]
        keeps_tower = strategy.keeps_tower and not strategy.encodes_first
        model.weights.keep(decoder + model.visual_modules if keeps_tower else decoder)
        # A frozen tower is loaded only at the first cache miss, which may never come.
        model.weights.load_resident([model.module] if footprint.trains_images else decoder)

    def retrying(self, work: Callable[[], _Result]) -> _Result:
        """Retries `work` under smaller plans while memory runs out. Each call must read the plan anew."""
        while True:
            try:
                result = fast_paths.with_fallback(work)
            except RuntimeError as error:
                if not device_errors.is_out_of_memory(error):
                    raise
                cause = f"The device ran out of memory ({error})"
            else:
                if (peak := mx.get_peak_memory()) > max(self.plan.planned_bytes, self.plan.budget_bytes):
                    self._step_down(f"Memory reached {gigabytes(peak)}, which is over the plan")
                return result
            # Outside `except`, the traceback no longer holds the failed attempt's arrays.
            if not self._step_down(cause):
                raise InputError(
                    f"{cause}, and no smaller plan is left. Close other programs, then pass --resume."
                )

    def _step_down(self, cause: str) -> bool:
        self.peak_bytes = self.peak_so_far()
        if smaller := self.planner.step_down(self.plan):
            self.plan = smaller
            events.warn(f"{cause}. {smaller.describe(self.planner.group.size)}", "memory_plan")
            self._limit_the_queue()
            self._batch_images()
            self.load_decoder()
        mx.reset_peak_memory()
        return smaller is not None

    def _batch_images(self) -> None:
        self.planner.footprint.features.images_at_once = self.plan.strategy.images_at_once

    def _limit_the_queue(self) -> None:
        self.planned_bytes = max(self.planned_bytes, self.plan.planned_bytes)
        if self.plan.limit_bytes is not None:
            self._earlier_limits.append(mx.set_memory_limit(self.plan.limit_bytes))

    def _restore_the_limit(self, count: int) -> None:
        while len(self._earlier_limits) > count:
            mx.set_memory_limit(self._earlier_limits.pop())


def _wire(size: int, undo: ExitStack) -> None:
    """Keeps `size` bytes from being paged out. Wiring has been tied to kernel panics, so it is opt-in."""
    if not mx.metal.is_available():
        return events.warn("--wired-memory has no effect here: only macOS wires a GPU's memory.")
    most = int(mx.device_info()["max_recommended_working_set_size"])
    undo.callback(mx.set_wired_limit, mx.set_wired_limit(min(size, most)))
    undo.callback(mx.synchronize)
    return None

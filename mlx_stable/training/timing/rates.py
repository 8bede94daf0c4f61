"""How fast each kind of work has gone in this run."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from mlx_stable.core import clock
from mlx_stable.processing.features import FeatureSource

IMAGE_STAGES = ("preprocess", "vision_tower", "image_tokens")
"""The stages that a warm cache saves."""
_RECENT_UPDATES = 10
_RECENT_NEW_IMAGES = 50
"""A cache that is partly warm makes the cost of new images uneven, so it is averaged for longer."""
_LEAST_SECONDS, _MOST_SAMPLES = 30.0, 200
"""Quick updates are averaged over more of them, so that a hiccup is not taken for a slower machine."""
_SETTLED_AFTER = 5
_SLOW_IN_A_ROW = 3
"""This many slow samples in a row are believed at once, without waiting for the average."""


@dataclass
class Timed:
    seconds: float = 0.0
    """The time that the same work would take again."""
    once: float = 0.0
    """The further time that went into images which the cache now holds."""


def is_filling_cache(features: FeatureSource) -> bool:
    return bool(features.cache and features.cache.is_accepting)


@contextmanager
def timed(features: FeatureSource) -> Iterator[Timed]:
    features.stopwatch.take()
    started = clock.now()
    yield (result := Timed())
    stages = features.stopwatch.take()
    result.once = sum(stages[name] for name in IMAGE_STAGES) if is_filling_cache(features) else 0.0
    result.seconds = max(clock.now() - started - result.once, 0.0)


class _Sample(NamedTuple):
    seconds: float
    work: float

    @property
    def rate(self) -> float:
        return self.seconds / self.work


def _seconds(samples: Iterable[_Sample]) -> float:
    return sum(sample.seconds for sample in samples)


class Rate:
    """Recent seconds for each unit of work. The first sample, which pays for compiling, is not used."""

    def __init__(self, window: int = _RECENT_UPDATES, is_even: bool = True) -> None:
        """If the work `is_even`, one slow sample is a new shape to compile or a pause, and not the pace."""
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._window, self._is_even = window, is_even
        self._count = 0
        self._is_settled, self._settled = False, 0.0
        self.value: float | None = None

    def add(self, seconds: float, work: float) -> None:
        self._count += 1
        if self._count == 1:
            return
        samples = self._samples
        samples.append(_Sample(seconds, work))
        while len(samples) > self._window and _seconds(samples) - samples[0].seconds >= _LEAST_SECONDS:
            samples.popleft()
        kept = sorted(samples, key=lambda sample: sample.rate)
        if self._is_even and len(kept) > 1:
            kept.pop()
        self.value = _seconds(kept) / sum(sample.work for sample in kept)
        latest = list(samples)[-_SLOW_IN_A_ROW:]
        if not self._is_settled:
            self._settled = self.value
            has_lasted = _seconds(samples) >= _LEAST_SECONDS or len(samples) == _MOST_SAMPLES
            self._is_settled = self._count >= _SETTLED_AFTER and has_lasted
        elif self._is_even and _seconds(latest) >= _LEAST_SECONDS / 2:
            self.value = max(self.value, min(sample.rate for sample in latest))

    @property
    def slowdown(self) -> float:
        """How many times slower the work goes now than it did at first."""
        return (self.value or 0) / self._settled if self._settled else 1.0

    @property
    def surge(self) -> float:
        """How many times slower than `value` the last few seconds of work went."""
        latest: list[_Sample] = []
        for sample in reversed(self._samples):
            latest.append(sample)
            if _seconds(latest) >= _LEAST_SECONDS / 2:
                break
        return _seconds(latest) / sum(sample.work for sample in latest) / self.value if self.value else 1.0


def _new_image_rate() -> Rate:
    return Rate(_RECENT_NEW_IMAGES, is_even=False)


@dataclass
class Rates:
    """Work that is seldom measured is kept in seconds at the run's first pace, and scales by `slowdown`."""

    ordinary: Rate = field(default_factory=Rate)
    """An update, for each token of its work. Time on images is apart."""
    frozen: Rate = field(default_factory=Rate)
    new_image: Rate = field(default_factory=_new_image_rate)
    """A row's images and any frozen prefix, the first time that they are used."""
    uncached_images: Rate = field(default_factory=Rate)
    """An update's time on images that no cache will save."""
    rehearsed_image: float = 0.0
    """A row's images in the rehearsal, which stands in for `new_image` at first."""
    held_out_image: float = 0.0
    """The same for a validation row."""
    reading: float | None = None
    """The loss, for each token."""
    prompt: float | None = None
    """Reading a prompt and weighing its labels, for each token."""
    decoding_step: float | None = None
    """One step of generating, however many answers take part."""
    decoded_token: float | None = None
    """What each answer adds to a step of generating."""
    validation_answers: float | None = None
    """All the answers of one validation."""
    save: float | None = None
    known_base_share: float = 0.0
    """The share of the base model's answers that cost nothing, since the cache has them."""

    @property
    def slowdown(self) -> float:
        return max(self.ordinary.slowdown, self.frozen.slowdown, 1.0)

    @property
    def caution(self) -> float:
        """A further factor for work that cannot be stopped once begun, if the last updates were slow."""
        return max((self.ordinary if self.ordinary.value else self.frozen).surge, 1.0)

    def forget_new_images(self) -> None:
        self.new_image = _new_image_rate()
        self.rehearsed_image = self.held_out_image = 0.0

"""A model that is ready to run: its weights, adapter, tokenizer and image settings. It knows no data set."""

from dataclasses import replace
from datetime import date
from functools import cached_property

from mlx_stable import console
from mlx_stable.adapters import targets
from mlx_stable.adapters.files import SavedAdapter
from mlx_stable.adapters.lora import Adapter
from mlx_stable.adapters.whole import WholeWeights
from mlx_stable.config import Options
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.loading import load_weights
from mlx_stable.processing.earlier_run import warn_if_base_changed
from mlx_stable.processing.feature_cache import FeatureCache
from mlx_stable.processing.features import FeatureSource
from mlx_stable.processing.score_cache import ScoreCache
from mlx_stable.processing.stopwatch import Stopwatch
from mlx_stable.processing.tokens import RowTokenizer
from mlx_stable.processing.validate import make_tokenizer


class InferenceModel:
    def __init__(
        self,
        options: Options,
        folder: ModelFolder | None = None,
        today: date | None = None,
        cast: bool = True,
        resident: bool = True,
    ) -> None:
        """`today` is the date for chat templates that print one."""
        self._options, self._today = options, today or date.today()
        self.folder = folder or ModelFolder.from_options(options)
        saved = SavedAdapter.open(options.adapter_path) if options.adapter_path else None
        self.model = load_weights(
            self.folder, options.dtype, (saved and saved.quantization) or options.quantize, cast, resident
        )
        self.adapter: Adapter | None = saved.attach(self.model) if saved else None
        if saved:
            warn_if_base_changed(saved, self.folder)
        self.stopwatch = Stopwatch()

    def start_again(self, options: Options, today: date) -> None:
        """For another run on the same weights, which stay loaded."""
        if self.adapter:
            self.adapter.detach(self.model.module)
        self._options, self._today, self.model.precision.promoted = options, today, frozenset()
        saved = SavedAdapter.open(options.adapter_path) if options.adapter_path else None
        self.adapter = saved.attach(self.model) if saved else None
        for name in ("tokenizer", "features", "scores"):
            vars(self).pop(name, None)

    def require_adapter(self) -> Adapter:
        """The adapter that was loaded, or else a new one."""
        if self.adapter is None and self._options.full_fine_tuning:
            self.adapter = WholeWeights(self.model, targets.whole_names(self.model, self._options))
        if self.adapter is None:
            self.adapter = Adapter(
                self.model.module, targets.choose(self.model, self._options), self.model.weights
            )
            self.adapter.install(self.adapter.initial_weights(self._options.seed))
        return self.adapter

    def limit_images(self, tokens: int) -> Options:
        """Returns the options as they are from now on."""
        self._options = replace(self._options, max_image_tokens=tokens)
        self.features.recipe = self.folder.image_recipe(self._options)
        vars(self).pop("tokenizer", None)
        return self._options

    @cached_property
    def tokenizer(self) -> RowTokenizer:
        return make_tokenizer(self._options, self.folder, self._today)

    @cached_property
    def features(self) -> FeatureSource:
        options, recipe, cache = self._options, self.folder.image_recipe(self._options), None
        is_frozen = not (self.adapter and targets.reaches_images(self.model, self.adapter.spec))
        if recipe and not options.no_feature_cache:
            if is_frozen:
                cache = FeatureCache(options.cache_path / "features", options.cache_size_gb * 1e9)
            else:
                console.note("The adapter changes how images are encoded, so the feature cache is off.")
        return FeatureSource(self.model, recipe, cache, self.folder.fingerprint, self.stopwatch, is_frozen)

    @cached_property
    def scores(self) -> ScoreCache:
        return ScoreCache(self.features, None if self._options.no_feature_cache else self._options.cache_path)

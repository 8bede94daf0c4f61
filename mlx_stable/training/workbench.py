"""The checked data and the loaded model, which training, the probe and scoring all start from."""

from dataclasses import dataclass
from datetime import date

import mlx.core as mx
import numpy as np

from mlx_stable import blas, console
from mlx_stable.adapters import targets
from mlx_stable.adapters.files import SavedAdapter
from mlx_stable.adapters.lora import Adapter
from mlx_stable.config import Options
from mlx_stable.models.base import Model
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.loading import load_weights
from mlx_stable.pipeline.feature_cache import FeatureCache
from mlx_stable.pipeline.features import FeatureSource
from mlx_stable.pipeline.loader import Loader
from mlx_stable.pipeline.split import Split
from mlx_stable.pipeline.stopwatch import Stopwatch
from mlx_stable.pipeline.tokens import RowTokenizer
from mlx_stable.pipeline.vetting import Purpose, VettedData, vet
from mlx_stable.training import memory
from mlx_stable.training.forward import Forward
from mlx_stable.training.objectives import make_objective


@dataclass
class Workbench:
    options: Options
    folder: ModelFolder
    data: VettedData
    tokenizer: RowTokenizer
    forward: Forward
    start_weights: mx.array | None
    """Those of the adapter that was named, or of a new one. None when scoring a model alone."""
    features: FeatureSource
    stopwatch: Stopwatch

    @classmethod
    def prepare(cls, options: Options, today: date, purpose: Purpose = "train") -> "Workbench":
        """All the data is checked before any weight is loaded, so problems show in the first seconds."""
        options.require("model_path", "dataset")
        folder = ModelFolder.open(str(options.model_path), options.trust_remote_code)
        saved = SavedAdapter.open(options.adapter_path) if options.adapter_path else None
        data = vet(options, folder, today, purpose)
        data.require_usable(options.skip_bad_rows)
        assert data.tokenizer is not None
        if advice := blas.advice():
            console.warn(advice)
        memory.require_room_for_weights(options, folder)
        model = load_weights(folder, options.dtype, (saved and saved.quantization) or options.quantize)
        adapter, weights = saved.attach(model) if saved else (None, None)
        if adapter is None and purpose == "train":
            adapter = Adapter(model.module, targets.choose(model, options))
            adapter.install(weights := adapter.initial_weights(options.seed))

        encodes = not (adapter and targets.reaches_images(model, adapter.spec))
        cache = None
        if not options.no_feature_cache and data.tokenizer.recipe:
            if encodes:
                cache = FeatureCache(options.cache_path / "features", options.cache_size_gb * 1e9)
            else:
                console.note("The adapter changes how images are encoded, so the feature cache is off.")
        stopwatch = Stopwatch()
        features = FeatureSource(model, data.tokenizer.recipe, cache, folder.fingerprint, stopwatch, encodes)
        reference = adapter.neutral_weights if adapter and purpose == "score" else weights
        forward = Forward(model, make_objective(options), adapter, reference)
        return cls(options, folder, data, data.tokenizer, forward, weights, features, stopwatch)

    @property
    def model(self) -> Model:
        return self.forward.model

    def loader(self, role: str) -> Loader:
        split = Split(
            self.data.examples[role],
            self.data.images,
            self.tokenizer,
            self.data.surveys[role].require_unchanged,
        )
        return Loader(split, self.features, self.stopwatch, self.options.workers)

    def by_length(self, role: str) -> list[int]:
        rows = self.data.surveys[role].rows
        return rows["index"][np.argsort(rows["tokens"], kind="stable")].tolist()

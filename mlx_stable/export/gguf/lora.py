"""The --lora-only file, which llama.cpp applies to a base model that is already GGUF."""

from collections.abc import Iterator

import gguf
import mlx.core as mx
import numpy as np

from mlx_stable.adapters.base import Trainable
from mlx_stable.adapters.lora_adapter import LoraAdapter
from mlx_stable.core.errors import InputError
from mlx_stable.export.gguf import tensors
from mlx_stable.export.gguf.decoders import Decoder
from mlx_stable.export.gguf.files import StoredTensor
from mlx_stable.export.gguf.tensors import Tensor


class LoraFile:
    def __init__(self, adapter: Trainable, decoder: Decoder) -> None:
        if not isinstance(adapter, LoraAdapter):
            raise InputError(
                f"This {adapter.noun} has no LoRA for llama.cpp to apply. Leave out --lora-only."
            )
        self._adapter, self._decoder = adapter, decoder
        spec, model = adapter.spec, decoder.model
        outside = [name for name in spec.targets if not name.startswith(f"{model.layers_path}.")]
        if changed := [*outside, *spec.full_tensors]:
            what = "the vision tower or projector" if model.is_visual(changed[0]) else changed[0]
            raise InputError(
                f"This adapter changes {what}, and llama.cpp applies a LoRA only to the decoder's layers. "
                "Leave out --lora-only, to merge it into the model."
            )
        if spec.dora:
            raise InputError(
                "llama.cpp cannot apply DoRA. Leave out --lora-only, to merge it into the model."
            )

    def describe(self, writer: gguf.GGUFWriter) -> None:
        spec = self._adapter.spec
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        # llama.cpp always divides alpha by the rank, whereas rsLoRA divides by its square root.
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, spec.scale * spec.rank)

    def tensors(self) -> Iterator[Tensor]:
        for path, layer in self._adapter.layers.items():
            a, b = self._names(path)
            yield tensors.in_memory(a, layer.lora_a.T, may_be_rounded=True)
            yield tensors.in_memory(b, np.array(layer.lora_b.T)[self._order(path)], may_be_rounded=True)

    def weights_in(self, stored: dict[str, StoredTensor]) -> mx.array:
        """The adapter's flat weight vector, with the rounding of the stored file."""
        matrices: dict[str, np.ndarray] = {}
        for path in self._adapter.layers:
            a, b = (stored[name].rows(slice(None)) for name in self._names(path))
            matrices |= {f"{path}.lora_a": a.T, f"{path}.lora_b": b[np.argsort(self._order(path))].T}
        return self._adapter.join(matrices)

    def _names(self, path: str) -> tuple[str, str]:
        name = self._decoder.name_of(path)
        return f"{name}.weight.lora_a", f"{name}.weight.lora_b"

    def _order(self, path: str) -> np.ndarray:
        return self._decoder.row_order(path, len(self._adapter.layers[path].weight))

"""A vision tower and its projector, as the `mmproj` file that llama.cpp reads beside the model."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import gguf
import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_stable.export.gguf import tensors
from mlx_stable.export.gguf.decoders import require
from mlx_stable.export.gguf.tensors import Tensor
from mlx_stable.models.base import Model
from mlx_stable.models.cpu_products import dense_weight
from mlx_stable.models.images import ImageRecipe

_QWEN_WINDOW = 112
_QWEN_EPSILON = 1e-6


class Tower(ABC):
    projector_type: ClassVar[str]
    prefixes: ClassVar[dict[str, str]] = {}
    """Replacements that turn our module paths into those of the gguf package's name map."""

    def __init__(self, model: Model, recipe: ImageRecipe) -> None:
        self.model, self.vision, self.recipe = model, model.vision, recipe
        self.depth: int = self.vision.get("depth") or self.vision["num_hidden_layers"]
        # The name map counts a projector's three layers as blocks.
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, max(self.depth, 3))

    def describe(self, writer: gguf.GGUFWriter) -> None:
        activation, recipe = self.vision["hidden_act"], self.recipe
        writer.add_type(gguf.GGUFType.MMPROJ)
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(self.projector_type)
        writer.add_vision_projection_dim(self.model.text["hidden_size"])
        writer.add_vision_patch_size(self.vision["patch_size"])
        writer.add_vision_block_count(self.depth)
        # With neither flag set, llama.cpp uses quick GELU.
        writer.add_vision_use_silu(activation == "silu")
        writer.add_vision_use_gelu(activation.startswith("gelu"))
        # llama.cpp always divides pixels by 255 before it normalises them.
        mean, std = (np.broadcast_to(part, 3) / (255 * recipe.rescale) for part in (recipe.mean, recipe.std))
        writer.add_vision_image_mean(mean.tolist())
        writer.add_vision_image_std(std.tolist())
        self.describe_sizes(writer)

    @abstractmethod
    def describe_sizes(self, writer: gguf.GGUFWriter) -> None: ...

    @abstractmethod
    def patch_tensors(self, convolution: nn.Module) -> Iterator[Tensor]: ...

    def name_of(self, path: str) -> str:
        for ours, theirs in self.prefixes.items():
            path = path.replace(ours, theirs)
        return self._names[path]

    def tensors(self) -> Iterator[Tensor]:
        model = self.model
        roots = [model.tower_path, *model.projector_paths]
        for root in (root for root in roots if not root.startswith(f"{model.tower_path}.")):
            for path, module in tensors.own_weights(model.find(root), root):
                yield from self.tensors_of(path, module)

    def tensors_of(self, path: str, module: nn.Module) -> Iterator[Tensor]:
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            yield from self.patch_tensors(module)
            if "bias" in module:
                yield tensors.in_memory("v.patch_embd.bias", module.bias)
        elif isinstance(module, nn.Embedding | nn.QuantizedEmbedding):
            # llama.cpp can add and interpolate position embeddings only in float32.
            yield tensors.in_memory(f"{self.name_of(path)}.weight", dense_weight(module))
        else:
            yield from tensors.of_module(self.name_of(path), path, module)


class Siglip(Tower):
    def describe_sizes(self, writer: gguf.GGUFWriter) -> None:
        vision, size = self.vision, self.vision["image_size"]
        require(self.recipe.plan((size, size)).tile == (size, size), "image size, which is not its tower's")
        writer.add_vision_image_size(size)
        writer.add_vision_embedding_length(vision["hidden_size"])
        writer.add_vision_feed_forward_length(vision["intermediate_size"])
        writer.add_vision_head_count(vision["num_attention_heads"])
        writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
        writer.add_vision_projector_scale_factor(self.pooling)

    @property
    @abstractmethod
    def pooling(self) -> int: ...

    def patch_tensors(self, convolution: nn.Module) -> Iterator[Tensor]:
        yield tensors.in_memory("v.patch_embd.weight", mx.moveaxis(convolution.weight, -1, 1))


class Idefics3(Siglip):
    projector_type = gguf.VisionProjectorType.IDEFICS3
    prefixes: ClassVar[dict[str, str]] = {
        "vision_model.": "model.vision_model.",
        "connector.": "model.connector.",
    }

    @property
    def pooling(self) -> int:
        return self.model.config["scale_factor"]


class Gemma3(Siglip):
    projector_type = gguf.VisionProjectorType.GEMMA3

    @property
    def pooling(self) -> int:
        return self.model.module.multi_modal_projector.kernel_size

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        # llama.cpp transposes the projection at run time, so it cannot be quantized.
        projection = self.model.module.multi_modal_projector.mm_input_projection_weight
        yield tensors.in_memory("mm.input_projection.weight", projection)

    def tensors_of(self, path: str, module: nn.Module) -> Iterator[Tensor]:
        if path.endswith(".mm_soft_emb_norm"):
            yield tensors.in_memory(f"{self.name_of(path)}.weight", 1 + module.weight)
        else:
            yield from super().tensors_of(path, module)


class Qwen2VL(Tower):
    projector_type = gguf.VisionProjectorType.QWEN2VL
    prefixes: ClassVar[dict[str, str]] = {"vision_tower.": "visual."}
    splits_projections = True

    def describe_sizes(self, writer: gguf.GGUFWriter) -> None:
        vision, width = self.vision, self.vision.get("embed_dim") or self.vision["hidden_size"]
        require(vision["temporal_patch_size"] == 2, "patches, which do not have two frames")
        require(vision["rope_parameters"]["rope_theta"] == 10000, "rotation in the vision tower")
        writer.add_vision_image_size(self.nominal_size)
        writer.add_vision_embedding_length(width)
        mlp_width = vision.get("intermediate_size") or int(width * vision["mlp_ratio"])
        writer.add_vision_feed_forward_length(mlp_width)
        writer.add_vision_head_count(vision["num_heads"])
        writer.add_vision_attention_layernorm_eps(_QWEN_EPSILON)
        writer.add_vision_spatial_merge_size(vision["spatial_merge_size"])

    @property
    def nominal_size(self) -> int:
        """The file must state an image size, although each image keeps its own."""
        return 40 * self.vision["patch_size"]

    def patch_tensors(self, convolution: nn.Module) -> Iterator[Tensor]:
        for frame, name in enumerate(["v.patch_embd.weight", "v.patch_embd.weight.1"]):
            yield tensors.in_memory(name, mx.moveaxis(convolution.weight[:, frame], -1, 1))

    def tensors_of(self, path: str, module: nn.Module) -> Iterator[Tensor]:
        if path.endswith(".qkv") and self.splits_projections:
            for letter, rows in zip("qkv", np.split(np.arange(len(module.weight)), 3), strict=True):
                name = self.name_of(path.removesuffix("qkv") + letter)
                yield from tensors.of_module(name, path, module, rows)
        else:
            yield from super().tensors_of(path, module)


class Qwen25VL(Qwen2VL):
    projector_type = gguf.VisionProjectorType.QWEN25VL

    def describe_sizes(self, writer: gguf.GGUFWriter) -> None:
        super().describe_sizes(writer)
        whole = sorted(index for index in self.vision["fullatt_block_indexes"] if index < self.depth)
        period = [*whole, self.depth][0] + 1
        is_regular = whole == list(range(period - 1, self.depth, period))
        require(is_regular and self.vision["window_size"] == _QWEN_WINDOW, "windows in the vision tower")
        writer.add_vision_n_wa_pattern(period)


class Qwen3VL(Qwen2VL):
    projector_type = gguf.VisionProjectorType.QWEN3VL
    prefixes: ClassVar[dict[str, str]] = {
        "vision_tower.": "visual.",
        ".merger.norm": ".merger.ln_q",
        ".merger.linear_fc1": ".merger.mlp.0",
        ".merger.linear_fc2": ".merger.mlp.2",
    }
    splits_projections = False

    @property
    def nominal_size(self) -> int:
        return int(self.vision["num_position_embeddings"] ** 0.5) * self.vision["patch_size"]

    def describe_sizes(self, writer: gguf.GGUFWriter) -> None:
        super().describe_sizes(writer)
        deep = self.vision["deepstack_visual_indexes"]
        writer.add_vision_is_deepstack_layers([index in deep for index in range(self.depth)])

    def name_of(self, path: str) -> str:
        if found := re.search(r"\.deepstack_merger_list\.(\d+)\.(\w+)$", path):
            # llama.cpp numbers a deepstack merger by the block that it follows.
            block = self.vision["deepstack_visual_indexes"][int(found[1])]
            return self._names[f"model.visual.deepstack_merger_list.{block}.{found[2]}"]
        return super().name_of(path)

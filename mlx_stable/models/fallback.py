"""Any other mlx-vlm model, through its own forward pass and processor."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.models import verification
from mlx_stable.models.attention import differentiable_everywhere
from mlx_stable.models.base import Config, EncodedSequence, Model, pad_rows
from mlx_stable.models.decoder import Inputs
from mlx_stable.models.layout import TokenLayout, select

FOREIGN_ERRORS = (
    ValueError,
    TypeError,
    KeyError,
    IndexError,
    AttributeError,
    ImportError,
    OSError,
    RuntimeError,
)
"""What code that we have never seen raises when a model does not suit it."""


@contextmanager
def blaming_mlx_vlm(action: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FOREIGN_ERRORS as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"mlx-vlm cannot {action} ({type(error).__name__}: {cause}). "
            "Choose a model of a family in docs/models.md."
        ) from error


class FallbackModel(Model):
    packs_tokens = False
    is_fallback = True

    @classmethod
    def load_with_mlx_vlm(cls, path: Path, config: Config, trust_remote_code: bool) -> nn.Module:
        from mlx_vlm.utils import load_model

        # mlx-vlm reads the config from the folder, so it gets a folder of links with the normalised one.
        with tempfile.TemporaryDirectory() as links, blaming_mlx_vlm("load this model"):
            for file in path.iterdir():
                if file.name != "config.json":
                    Path(links, file.name).symlink_to(file.resolve())
            Path(links, "config.json").write_text(json.dumps(config))
            return load_model(Path(links), lazy=True, trust_remote_code=trust_remote_code)

    def __init__(self, module: nn.Module, config: Config, dtype_name: str) -> None:
        language = module.get("language_model", module)
        named = dict(module.named_modules())
        own = next(name for name, part in named.items() if part is language)
        inside = {name: part for name, part in named.items() if name.startswith(own)}
        embeddings = [
            part for part in inside.values() if isinstance(part, nn.Embedding | nn.QuantizedEmbedding)
        ]
        stacks = [
            match[1] for name in inside if (match := re.fullmatch(r"(.*(?:layers|blocks|\bh))\.0", name))
        ]
        if not embeddings or not stacks:
            raise InputError("This model has no decoder that we can find. Choose a family in docs/models.md.")
        self._embedding = max(embeddings, key=lambda part: len(part.weight))
        self._layers_path, self._language_path = min(stacks, key=len), own
        text = {"vocab_size": len(self._embedding.weight)} | config["text_config"]
        super().__init__(module, config | {"text_config": text}, dtype_name)
        self._saved_config = config
        self._language = language
        # Some models keep positions between calls, in attributes that start out empty.
        self._empty = [(part, key) for part in named.values() for key, v in vars(part).items() if v is None]
        self._norms = [part for part in inside.values() if "Norm" in type(part).__name__ and "weight" in part]
        module.train()  # In this mode mlx-vlm avoids its Metal kernels that have no gradient.

    @property
    def layers_path(self) -> str:
        return self._layers_path

    @property
    def embedding(self) -> nn.Module:
        return self._embedding

    @property
    def head(self) -> None:
        """The model's own forward pass runs it."""

    @property
    def layers(self) -> list[nn.Module]:
        return []

    @property
    def input_modules(self) -> list[nn.Module]:
        return []

    def untie_head(self, undo: ExitStack) -> None:
        """The model's own forward pass decides what is tied."""

    def export_config(self, saved: Config) -> Config:
        return self._saved_config

    def verify_forward(
        self, sample: Callable[[], EncodedSequence], gradients: Callable[[], dict[str, np.ndarray]]
    ) -> None:
        with self.precision.widened(), blaming_mlx_vlm("run this model"):
            self.batches_rows = verification.verify_forward(self, sample(), gradients)
        events.note(
            "This model trains through mlx-vlm's own forward pass, which passed the checks before step 1. "
            "Off: MLX preprocessing, the feature cache, logits at supervised positions only, shared "
            "prefixes, the float32 residual stream, gradient checkpointing and compiling."
            + ("" if self.batches_rows else " It is wrong on a batch, so rows run singly and accumulate.")
        )

    def is_visual(self, name: str) -> bool:
        return not name.startswith(self._language_path)

    def read_processor_output(
        self, rows: list[EncodedSequence], arrays: dict[str, np.ndarray], real: np.ndarray
    ) -> None:
        extras = {
            name: value for name, value in arrays.items() if name not in ("input_ids", "attention_mask")
        }
        if extras and not (len(rows) == 1 and real.all()):
            raise InputError("For this model, logits() takes one unpadded row at a time.")
        rows[0].extras = extras

    def prepare(self, rows: list[EncodedSequence], sources: np.ndarray, cells: np.ndarray | None) -> Inputs:
        """Rows go together only where all their arrays have the same shapes. Each key is `group/name`."""
        groups: dict[Any, list[int]] = {}
        for index, row in enumerate(rows):
            shapes = tuple((name, value.shape) for name, value in row.extras.items())
            groups.setdefault(shapes if self.batches_rows else index, []).append(index)
        inputs = {"sources": mx.array(sources)}
        for number, members in enumerate(groups.values()):
            chosen = [rows[index] for index in members]
            length = max(len(row.token_ids) for row in chosen)
            inputs[f"{number}/rows"] = mx.array(members)
            inputs[f"{number}/input_ids"] = mx.array(pad_rows([row.token_ids for row in chosen], length))
            for name in chosen[0].extras:
                inputs[f"{number}/{name}"] = mx.array(np.concatenate([row.extras[name] for row in chosen]))
        return inputs

    def hidden_states(
        self,
        inputs: Inputs,
        only: mx.array | None = None,
        gradient_checkpointing: bool = False,
        layout: TokenLayout | None = None,
    ) -> mx.array:
        """The logits themselves, as the model's own forward does not stop before its head."""
        groups: dict[str, Inputs] = {}
        for key, value in inputs.items():
            if "/" in key:
                groups.setdefault(key.partition("/")[0], {})[key.partition("/")[2]] = value
        order = mx.argsort(mx.concatenate([group.pop("rows") for group in groups.values()]))
        length = inputs["sources"].shape[1]
        grids = [self._forward(group) for group in groups.values()]
        grid = mx.concatenate([mx.pad(part, [(0, 0), (0, length - part.shape[1]), (0, 0)]) for part in grids])
        return select(grid[order].flatten(0, 1), only)

    def project(self, hidden: mx.array) -> mx.array:
        return hidden

    def _forward(self, arrays: Inputs) -> mx.array:
        extras = dict(arrays)
        token_ids, pixels = extras.pop("input_ids"), extras.pop("pixel_values", None)

        def block(x: mx.array) -> mx.array:
            for part, key in self._empty:
                setattr(part, key, None)
            # The decoder is one block. Its norms' dtype decides that of everything after them.
            wide = [norm.weight for norm in self._norms]
            for norm in self._norms:
                norm.weight = norm.weight.astype(x.dtype)
            try:
                # A padding mask would replace the causal one, and padding on the right needs none.
                output = self.module(token_ids, pixels, mask=None, **extras)
            finally:
                for norm, weight in zip(self._norms, wide, strict=True):
                    norm.weight = weight
            return getattr(output, "logits", output)

        with blaming_mlx_vlm("run this model"), differentiable_everywhere():
            logits = self.precision.run(self._language, block, mx.zeros(1))
        if logits.shape[:2] != token_ids.shape:
            raise InputError(
                f"This model turns {token_ids.shape[1]} tokens into {logits.shape[1]} positions, "
                "so its answers cannot be located. Choose a model of a family in docs/models.md."
            )
        return logits

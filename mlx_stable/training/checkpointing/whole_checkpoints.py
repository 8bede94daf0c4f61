"""Checkpoints of full fine-tuning, a tensor at a time. Any number of ranks can resume one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_stable import ownership, storage
from mlx_stable.adapters import files
from mlx_stable.adapters.whole import version
from mlx_stable.training.checkpointing.checkpoints import Checkpoints
from mlx_stable.training.checkpointing.state import State
from mlx_stable.training.optimizer import OptimizerState
from mlx_stable.training.shards import Shards


@dataclass
class WholeCheckpoints(Checkpoints):
    shards: Shards
    _loaded: Path | None = None

    @property
    def can_save_alone(self) -> bool:
        return self.shards.group.size == 1 and not self.shards.is_torn

    def write_weights(self, folder: Path, state: State) -> None:
        ownership.write(folder / files.CONFIG_FILE, storage.json_bytes(files.describe_whole(self.adapter)))
        for name, path in self._parts(folder).items():
            try:
                mx.save_safetensors(path, self.shards.whole(name)._asdict(), {"tensor": name})
            except RuntimeError as error:
                raise OSError(str(error)) from error
            storage.sync(path)

    def help_save(self) -> None:
        for name in self.adapter.shapes:
            self.shards.whole(name)

    def weight_files(self, folder: Path) -> list[Path]:
        return list(self._parts(folder).values())

    def read_weights(self, folder: Path, step: int) -> mx.array:
        self._loaded = folder
        return version(step)

    def share(self, state: State) -> None:
        if not state.progress.step:
            return
        for name, path in self._parts(self._loaded or Path()).items():
            blank = dict.fromkeys(OptimizerState._fields, mx.zeros(self.adapter.shapes[name]))
            tensors: Any = mx.load(path) if self._loaded else blank
            mx.eval(tensors)
            self.shards.put(name, OptimizerState(**self.shards.group.from_leader(tensors)))
        self.shards.settle(state.progress.step)

    def _parts(self, folder: Path) -> dict[str, Path]:
        return {name: folder / f"tensor-{n:05d}.safetensors" for n, name in enumerate(self.adapter.shapes)}

"""Checks on a real batch before step 1, for faults that give a finite and wrong loss."""

import mlx.core as mx
import numpy as np

from mlx_stable.core import events
from mlx_stable.core.wording import excerpt
from mlx_stable.models.base import EncodedSequence, Model
from mlx_stable.processing.loader import Loader
from mlx_stable.processing.split import Split
from mlx_stable.session.session import Session
from mlx_stable.training.backward import Backward
from mlx_stable.training.objectives.sft import Sft

_UNTRAINED_FRACTION = 0.01


def verify_forward(session: Session, loader: Loader) -> None:
    """Test a fallback model's forward pass, on the shortest row that has an image."""
    adapter = session.require_adapter()
    rows = loader.split.stats.rows
    index = int(rows["index"][np.lexsort((rows["tokens"], rows["images"] == 0))[0]])

    def sample() -> EncodedSequence:
        batch = loader.load([index])
        return batch.encode(session.model, [len(row.token_ids) for row in batch.sequences])[0]

    def gradients() -> dict[str, np.ndarray]:
        backward = Backward(Sft(session), adapter)
        totals = backward(adapter.installed, loader.load([index]), 1.0, mx.random.key(0))
        return {name: np.array(own) for name, own in adapter.tensors(totals["gradient"]).items()}

    session.model.verify_forward(sample, gradients)


def warn_of_untrained_tokens(model: Model, split: Split) -> None:
    """Base models leave chat tokens' embeddings near zero, and a norm then blows up their gradient."""

    def lengths(token_ids: np.ndarray) -> np.ndarray:
        chunks = np.array_split(token_ids, len(token_ids) // 4096 + 1)
        vectors = (model.embedding(mx.array(chunk)).astype(mx.float32) for chunk in chunks)
        return np.concatenate([np.array(mx.sqrt(mx.square(chunk).sum(axis=-1))) for chunk in vectors])

    supervised = np.array(sorted(split.stats.supervised_ids), np.int32)
    spread = np.linspace(0, model.vocabulary_size - 1, 512).astype(np.int32)
    own, usual = model.weights.run([model.embedding], lambda: (lengths(supervised), lengths(spread)))
    untrained = supervised[own < _UNTRAINED_FRACTION * np.nanmedian(usual)]
    if len(untrained):
        tokens = [split.require_tokenizer().decode(token_id[None]) for token_id in untrained]
        message = (
            f"These supervised tokens have untrained embeddings: {excerpt(tokens, 200)}. "
            "LoRA cannot teach it those. Use the model's Instruct version."
        )
        events.warn(message, "untrained_tokens", tokens=tokens)

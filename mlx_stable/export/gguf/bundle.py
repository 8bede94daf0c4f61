"""Fills an export's folder: the GGUF files, read back and compared, then the Modelfile and the card."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf

from mlx_stable.adapters.base import SavedWeights
from mlx_stable.core import events
from mlx_stable.core.config import Options
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import printable
from mlx_stable.export.card import public_name
from mlx_stable.export.gguf import files, vocabulary
from mlx_stable.export.gguf.card import model_card
from mlx_stable.export.gguf.chat import Chat
from mlx_stable.export.gguf.decoders import Decoder
from mlx_stable.export.gguf.families import GgufFamily
from mlx_stable.export.gguf.images import ImageHandling
from mlx_stable.export.gguf.lora import LoraFile
from mlx_stable.export.gguf.modelfile import modelfile, ollama_caveats
from mlx_stable.export.gguf.stored_model import use_stored_matrices
from mlx_stable.export.gguf.tensors import Tensor
from mlx_stable.export.gguf.usage import LORA_FILE, MMPROJ_FILE, MODEL_FILE, TEMPLATE_FILE, Usage
from mlx_stable.export.read_back import ROUNDING_ALLOWED, Comparison, ReadBack
from mlx_stable.models.images import PHONE_PHOTO
from mlx_stable.processing.tokens import TokenizedRow
from mlx_stable.saving.destination import CARD_FILE, staging
from mlx_stable.session.session import Session

_SPARE_CONTEXT = 4096
"""Beyond the longest row or photo. A model's whole context would take llama.cpp gigabytes."""
_FINER = {"q4_0": "--gguf-type q8_0", "q8_0": "--gguf-type f16", "f16": "--format merged"}


@dataclass(frozen=True)
class Bundle:
    comparison: Comparison
    command: str
    differences: list[str]
    """Between what llama.cpp and training give the model."""


@dataclass(frozen=True)
class _File:
    name: str
    metadata: gguf.GGUFWriter
    tensors: list[Tensor]
    kind: str


def write(session: Session, family: GgufFamily, saved: SavedWeights, kind: str, destination: Path) -> Bundle:
    options, folder = session.options, session.folder
    model, adapter, recipe = session.model, session.require_adapter(), session.tokenizer.recipe
    decoder, chat, name = (
        family.decoder(model, family.architecture),
        Chat.of(session),
        public_name(folder.name),
    )
    images = (
        family.image_handling(recipe, not options.lora_only) if family.image_handling and recipe else None
    )
    template, question = chat.template_for(images), _question(saved)
    differences = images.differences_for(question) if images else []
    if decoder.context_length < folder.context_length:
        differences.append(
            "llama.cpp has no sliding window for this family. "
            f"Keep chats within {decoder.context_length:,} tokens."
        )

    # Whatever can be refused is, before the slow work starts.
    metadata = _metadata(gguf.MODEL_ARCH_NAMES[family.architecture], name)
    if lora := LoraFile(adapter, decoder) if options.lora_only else None:
        lora.describe(metadata)
        planned = [_File(LORA_FILE, metadata, list(lora.tensors()), kind)]
    else:
        metadata.add_type(gguf.GGUFType.MODEL)
        decoder.describe(metadata)
        differences += vocabulary.describe(metadata, folder.tokenizer, len(model.embedding.weight), chat)
        if template:
            metadata.add_chat_template(template)
        planned = [_File(MODEL_FILE, metadata, list(decoder.tensors()), kind)]
        if family.tower and recipe and images:
            tower, metadata = family.tower(model, recipe), _metadata("clip", name)
            tower.describe(metadata)
            if images.tiled_edge is not None:
                metadata.add_vision_preproc_image_size(images.tiled_edge)
            # A tower is small, and too sensitive for four bits.
            planned.append(_File(MMPROJ_FILE, metadata, list(tower.tensors()), kind.replace("q4", "q8")))

    read_back = ReadBack(session)
    usage = _usage(options, question, decoder, chat, images, read_back.rows, session.answer_limit)
    with staging(destination) as staged:
        staged.mkdir()
        stored: dict[str, files.StoredTensor] = {}
        for file in planned:
            stored |= files.write(staged / file.name, file.metadata, file.tensors, file.kind, model.weights)
        if lora:
            adapter.install(lora.weights_in(stored))
        else:
            use_stored_matrices(model, [tensor for file in planned for tensor in file.tensors], stored)
        comparison = read_back.compare(model, has_rounded_tower=not lora)
        if not math.isfinite(comparison.max_difference):
            raise InputError("As GGUF the model gives non-finite logits. Use --format merged.")
        tokenizer = folder.tokenizer
        stops, bos = tokenizer.convert_ids_to_tokens(chat.stop_ids), vocabulary.leading_token(tokenizer)
        texts = {
            "Modelfile": modelfile(usage, chat, stops, bos),
            CARD_FILE: model_card(name, saved, kind, comparison, usage, differences),
        }
        for file_name, text in (texts | ({TEMPLATE_FILE: template} if lora and template else {})).items():
            (staged / file_name).write_text(text, encoding="utf-8")

    if comparison.rounding_over_effect > ROUNDING_ALLOWED:
        read_back.warn_of_rounding(comparison, f"rounding to {kind}", f"{_FINER[kind]} keeps more of it.")
    if lora and (saved.record.base_quantization or folder.config.get("quantization")):
        events.warn(
            "The adapter was trained on a model that MLX quantized. "
            "On another base its logits will differ a little."
        )
    for difference in differences:
        events.warn(difference)
    for caveat in usage.ollama_caveats:
        events.note(caveat)
    return Bundle(comparison, usage.command, differences)


def _metadata(architecture: str, name: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_name(printable(name))
    return writer


def _question(saved: SavedWeights) -> str:
    """What every row asked, or else the --prompt that their columns went into."""
    return saved.record.usual_prompt.question or saved.record.columns.get("prompt", "")


def _usage(
    options: Options,
    question: str,
    decoder: Decoder,
    chat: Chat,
    images: ImageHandling | None,
    rows: list[TokenizedRow],
    limit: int,
) -> Usage:
    flags = images.flags if images else ()
    learned = "".join(chat.tokenizer.decode(row.token_ids[row.supervised]) for row in rows)
    if not images and "enable_thinking" in (chat.template or "") and "</think>" not in learned:
        flags += ("--reasoning", "off")
    longest = max(len(row.token_ids) for row in rows)
    if recipe := chat.tokenizer.recipe:
        longest = max(longest, recipe.tokens(recipe.plan(PHONE_PHOTO)))
    return Usage(
        lora_only=options.lora_only,
        takes_images=images is not None,
        has_template=bool(chat.template),
        context_length=min(_SPARE_CONTEXT + longest // 1024 * 1024, decoder.context_length),
        prompt=(images.prompt_for(question) if images else question) or None,
        flags=flags,
        answer_limit=limit,
        ollama_caveats=ollama_caveats(options.lora_only, chat, images),
    )

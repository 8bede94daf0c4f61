"""A made-up chat, for checks that have a model and no data."""

import io
from datetime import date

import numpy as np
from PIL import Image

from mlx_stable import storage
from mlx_stable.config import Options
from mlx_stable.data.example import Example, ImageSource, Turn
from mlx_stable.data.image_index import CheckedImage
from mlx_stable.models.base import Model, Row
from mlx_stable.models.folder import ModelFolder
from mlx_stable.pipeline import pixels
from mlx_stable.pipeline.batch import Batch
from mlx_stable.pipeline.vetting import make_tokenizer

_SIDE = 224
_QUESTION, _ANSWER = "What does this show?", "Two gradients that cross, from dark blue to bright yellow."


def sample_row(folder: ModelFolder, model: Model) -> Row:
    """With an image if the model takes one. A folder without a tokenizer gets arbitrary tokens."""
    if not any(folder.path.glob("tokenizer*")):
        return Row(np.arange(1, 17, dtype=np.int32))
    options = Options(no_image_splitting=folder.family.has_fast_paths)
    tokenizer = make_tokenizer(options, folder, date(2025, 1, 1))
    down, across = np.indices((_SIDE, _SIDE), np.uint8)
    picture, buffer = np.stack([down, across, _SIDE - down], axis=-1), io.BytesIO()
    Image.fromarray(picture).save(buffer, "PNG")
    source = ImageSource("the sample image", buffer.getvalue())
    images = [
        CheckedImage(source, storage.digest(buffer.getvalue()), (_SIDE, _SIDE))
    ] * tokenizer.takes_images
    chat = Turn("user", (*[source] * len(images), _QUESTION)), Turn("assistant", (_ANSWER,))
    row = tokenizer.tokenize(
        Example(chat if folder.tokenizer.chat_template else (Turn("text", (_ANSWER,)),)), images
    )
    recipe = tokenizer.recipe
    tiles = {p.image.digest: pixels.preprocess(picture, p.plan, recipe) for p in row.images if recipe}
    return Batch([0], [row], tiles, is_encoded=recipe is None).model_rows(model, [len(row.token_ids)])[0]

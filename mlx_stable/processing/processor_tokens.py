"""Tokens and pixels from a fallback model's own processor."""

import threading
from dataclasses import replace
from datetime import date

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from mlx_stable.core.errors import BadRow, InputError
from mlx_stable.core.options import ProcessingOptions
from mlx_stable.data import images as image_files
from mlx_stable.models.fallback import FOREIGN_ERRORS
from mlx_stable.models.folder import ModelFolder
from mlx_stable.models.images import ImagePlan, shrink_to_fit
from mlx_stable.processing.tokens import Encoded, PlacedImage, RowTokenizer, TokenizedRow, Written


class ProcessorTokenizer(RowTokenizer):
    def __init__(
        self, folder: ModelFolder, options: ProcessingOptions, today: date, learns_prompts: bool = False
    ) -> None:
        super().__init__(folder, options, today, learns_prompts)
        self._max_size = options.max_image_size
        self._processor, self._lock = folder.processor, threading.Lock()
        if options.no_image_splitting:
            resizer = self._processor.image_processor
            if not (switches := folder.splitting_switches):
                raise InputError(
                    "This model's processor has no switch for --no-image-splitting. Leave it out."
                )
            for name in switches:
                setattr(resizer, name, False)

    def _untruncated_row(self, written: Written, encoded: Encoded) -> TokenizedRow:
        plain = super()._untruncated_row(replace(written, images=()), encoded)
        if not (images := written.images):
            return plain
        arrays = self._process(written)
        token_ids = arrays.pop("input_ids")[0].astype(np.int32)
        arrays.pop("attention_mask", None)
        # The processor only expands image tokens, so each answer is found again, working back from the end.
        supervised, starts = np.zeros(len(token_ids), bool), list[int]()
        limit = len(token_ids)
        ends = np.flatnonzero(np.diff(plain.supervised.astype(int), append=0) < 0) + 1
        for start, end in reversed(list(zip(plain.answer_starts, ends, strict=True))):
            wanted = plain.token_ids[max(start - 2, 0) : end]
            windows = sliding_window_view(token_ids[: max(limit, len(wanted))], len(wanted))
            if not len(found := np.flatnonzero((windows == wanted).all(axis=1))):
                raise BadRow("the model's processor changes the answer's tokens. Choose another model.")
            limit = int(found[-1]) + len(wanted) - int(end - start)
            supervised[limit : limit + end - start] = True
            starts.insert(0, limit)
        if len(token_ids) > self.max_length:
            raise BadRow(
                f"the row has {len(token_ids)} tokens, and this model cannot truncate a row with images. "
                "Raise --max-seq-length."
            )
        placed = tuple(PlacedImage(one, ImagePlan.single_tile(one.size), 0, starts[-1]) for one in images)
        return TokenizedRow(token_ids, supervised, placed, tuple(starts), extras=arrays)

    def _process(self, written: Written) -> dict[str, np.ndarray]:
        pictures = []
        for image in written.images:
            picture = Image.fromarray(image_files.decode(image.verified_bytes(), image.source.label))
            size = shrink_to_fit(image.size, self._max_size or max(image.size))
            pictures.append(picture.resize(size[::-1], Image.Resampling.BICUBIC))
        try:
            with self._lock:  # A processor is not known to be safe across threads.
                output = self._processor(
                    text=[written.text], images=pictures, add_special_tokens=self._needs_bos(written)
                )
                return {name: np.array(value) for name, value in output.items() if value is not None}
        except FOREIGN_ERRORS as error:
            raise BadRow(
                f"the model's processor refuses the row ({error}). Change the row to suit it."
            ) from error

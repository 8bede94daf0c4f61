"""A split of the data, ready to be tokenized row by row."""

from collections.abc import Callable
from dataclasses import dataclass

from mlx_stable.data.dataset import Examples
from mlx_stable.data.image_index import CheckedImage, ImageIndex
from mlx_stable.pipeline.tokens import RowTokenizer, TokenizedRow


@dataclass(frozen=True)
class Split:
    examples: Examples
    images: ImageIndex
    tokenizer: RowTokenizer
    require_unchanged: Callable[[int, list[CheckedImage]], None] = lambda *_: None

    def tokenize(self, index: int) -> TokenizedRow:
        example = self.examples[index]
        images = [self.images.check(source) for source in example.images]
        self.require_unchanged(index, images)
        return self.tokenizer.tokenize(example, images)

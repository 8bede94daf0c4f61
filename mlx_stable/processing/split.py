"""A split whose rows have all been checked, ready to be tokenized one at a time."""

from dataclasses import dataclass

from mlx_stable.data.dataset import Examples
from mlx_stable.data.example import Example
from mlx_stable.data.image_index import CheckedImage, ImageIndex
from mlx_stable.processing.stats import DatasetStats
from mlx_stable.processing.tokens import RowTokenizer, TokenizedRow


@dataclass(frozen=True)
class Split:
    examples: Examples
    stats: DatasetStats
    """Lists the usable examples that belong to this split."""
    images: ImageIndex
    tokenizer: RowTokenizer | None
    """None when `check` was given no model."""

    def require_tokenizer(self) -> RowTokenizer:
        assert self.tokenizer is not None
        return self.tokenizer

    @property
    def box_style(self) -> str:
        return self.tokenizer.box_style if self.tokenizer else "plain"

    def checked_images(self, example: Example) -> list[CheckedImage]:
        return [self.images.check(source) for source in example.images]

    def tokenize(self, index: int) -> TokenizedRow:
        example = self.examples[index]
        images = self.checked_images(example)
        self.stats.require_unchanged(index, images)
        return self.require_tokenizer().tokenize(example, images)

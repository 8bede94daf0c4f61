"""A split of the data, ready to be tokenized row by row."""

from dataclasses import dataclass

from mlx_stable.data.dataset import Examples
from mlx_stable.data.image_index import ImageIndex
from mlx_stable.pipeline.tokens import RowTokenizer, TokenizedRow


@dataclass(frozen=True)
class Split:
    examples: Examples
    images: ImageIndex
    tokenizer: RowTokenizer

    def tokenize(self, index: int) -> TokenizedRow:
        example = self.examples[index]
        return self.tokenizer.tokenize(example, [self.images.check(source) for source in example.images])

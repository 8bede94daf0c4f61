"""Answers rows that have no answer yet. `predict` and `generate` both come here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from mlx_stable.adapters.files import SavedAdapter, read_settings
from mlx_stable.config import Options
from mlx_stable.data.dataset import Examples
from mlx_stable.data.image_index import ImageIndex
from mlx_stable.data.tables import Table
from mlx_stable.data.usual_prompt import UsualPrompt
from mlx_stable.errors import BadRow, InputError
from mlx_stable.inference.answers import by_choice, choice_ids
from mlx_stable.inference.decoding import Prompt
from mlx_stable.inference.generation import GREEDY, Completion, generate
from mlx_stable.inference.sampling import Sampling
from mlx_stable.models.folder import ModelFolder
from mlx_stable.processing import earlier_run
from mlx_stable.processing.loader import FetchedBatch, Loader
from mlx_stable.processing.opening import make_row_format
from mlx_stable.processing.sampler import in_batches
from mlx_stable.processing.split import Split
from mlx_stable.processing.stats import collect_stats
from mlx_stable.processing.tokens import RowTokenizer
from mlx_stable.tasks.base import Scene


@dataclass(frozen=True)
class Reply:
    index: int
    answer: str = ""
    log_probability: float | None = None
    error: str = ""
    probabilities: Mapping[str, float] = field(default_factory=dict)
    scene: Scene | None = None
    is_cut: bool = False


def usual_prompt(options: Options, folder: ModelFolder) -> UsualPrompt:
    if options.adapter_path is None:
        return UsualPrompt.from_json(read_settings(folder.path).get("usual_prompt"))
    return earlier_run.usual_prompt(SavedAdapter.open(options.adapter_path))


def as_questions(table: Table, options: Options, folder: ModelFolder) -> Examples:
    """Each row gets the prompt of training, unless it has one of its own."""
    row_format = make_row_format(options, "score")
    return Examples(table, row_format.asking(usual_prompt(options, folder)))


def checked(examples: Examples, tokenizer: RowTokenizer, options: Options) -> Split:
    images = ImageIndex(options.cache_path)
    return Split(
        examples, collect_stats(examples, images.check, tokenizer, options.workers), images, tokenizer
    )


@dataclass
class TolerantLoader(Loader):
    """A row that fails is left out of its batch, since a photo can be moved while others are answered."""

    errors: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if cache := self.features.cache:  # Photos that are seen once would push out those of training.
            cache.is_accepting = False

    def fetch(self, indices: Sequence[int]) -> FetchedBatch:
        batch = FetchedBatch([], [], {})
        for index in indices:
            try:
                one = super().fetch([index])
            except InputError as error:
                if not isinstance(error.__cause__, BadRow):
                    raise
                self.errors[index] = str(error.__cause__)
            else:
                batch = FetchedBatch(
                    [*batch.indices, index], batch.rows + one.rows, batch.images | one.images
                )
        return batch


def replies(
    loader: TolerantLoader,
    rows: Sequence[int],
    max_new_tokens: int,
    rows_at_once: int,
    sampling: Sampling = GREEDY,
    on_text: Callable[[str], None] | None = None,
    choices: Sequence[str] = (),
) -> Iterator[Reply]:
    """In the order of `rows`. `on_text` gets an answer each time that it grows."""
    model, tokenizer = loader.features.model, loader.split.require_tokenizer()
    finished, scenes = dict[int, Reply](), dict[int, Scene]()

    def prompts(batches: Iterator[FetchedBatch]) -> Iterator[Prompt]:
        for batch in map(loader.assemble, batches):
            for number, index in enumerate(batch.indices):
                if len(images := batch.rows[number].images) == 1:
                    scenes[index] = Scene(images[0].image.size, images[0].plan.resizes[-1])
                weighed = []
                with suppress(BadRow):  # Its photo has gone since it was read, which need not matter.
                    weighed = choice_ids(loader.split, index, choices)
                yield Prompt.of(model, batch.only(number), index, max_new_tokens, weighed)

    def watch(row: Completion) -> None:
        if on_text:
            on_text(tokenizer.answer_text(row.token_ids))

    with closing(loader.prefetch(in_batches(rows, loader.features.images_at_once))) as batches:
        at_once = min(rows_at_once, len(rows))
        completions = generate(model, prompts(batches), tokenizer.stop_ids, at_once, sampling, watch)
        for index in rows:
            while index not in finished and index not in loader.errors and (done := next(completions, None)):
                text = tokenizer.answer_text(done.token_ids)
                weights = by_choice(choices, done.probabilities)
                finished[done.number] = Reply(
                    done.number,
                    text,
                    done.log_probability,
                    "",
                    weights,
                    scenes.pop(done.number, None),
                    done.stop_token is None,
                )
            yield finished.pop(index) if index in finished else Reply(index, error=loader.errors.pop(index))

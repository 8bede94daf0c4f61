"""Small tokenizers, one in the style of each kind that the GGUF families come with."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from mlx_stable.export.gguf.vocabulary import _SPLITTERS
from tests.tiny import chats

TEXT = (
    "It's   12345 o'clock, isn't it?\n\n  They'RE naïve: 2024/25 <b>isCamelCase</b>\n"
    "\tred, green and blue.  \n"
    "日本語 🙂 the theme then the other, 100 200  300"
)
_CONTROLS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_MARK_SPACES = normalizers.Replace(" ", "▁")


def _split(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), _BYTES])


def _byte_level(splitter):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = _BYTES  # Merges that cross words show a wrong split.
    _train(core, chats.VOCABULARY - 8, _CONTROLS, pre_tokenizers.ByteLevel.alphabet())
    core.pre_tokenizer = splitter
    return core


def _sentencepiece(normalizer=None, splitter=None):
    core = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    core.normalizer = _MARK_SPACES
    pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    _train(core, chats.VOCABULARY - 8, _CONTROLS + pieces, [])
    spec = json.loads(core.to_str())
    spec["added_tokens"] = spec["added_tokens"][: len(_CONTROLS)]
    core = Tokenizer.from_str(json.dumps(spec))
    core.normalizer, core.pre_tokenizer = normalizer, splitter
    core.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "<b>")])
    return core


def _train(core, size, special, alphabet):
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
        max_token_length=5,
    )
    core.train_from_iterator([TEXT.replace("🙂", "")], trainer)


_STYLES = {
    "smollm": lambda: _byte_level(
        pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
    ),
    "qwen": lambda: _byte_level(_split(PRETOKENIZE_REGEX)),
    "llama3": lambda: _byte_level(_split(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))),
    "tekken": lambda: _byte_level(
        _split(next(key for key, name in _SPLITTERS.items() if name == "tekken")[0])
    ),
    "gemma": lambda: _sentencepiece(_MARK_SPACES),
    "llama2": lambda: _sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), _MARK_SPACES])),
    "mistral": lambda: _sentencepiece(splitter=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "unknown": lambda: _byte_level(_split(r"\w+")),
}
KNOWN = [name for name in _STYLES if name != "unknown"]


def make(style):
    core = _STYLES[style]()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chats.TEXT
    )

"""Writes the tokenizer as one of llama.cpp's two kinds: byte-level BPE or SentencePiece."""

import json
import re
from typing import Any, NoReturn

import gguf
from gguf import TokenType

from mlx_stable.core.errors import InputError
from mlx_stable.export.gguf.chat import Chat

_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}",): "llama-bpe",
    (rf"{_WORDS}|\p{{N}}|{_REST}",): "qwen2",
    (rf"{_CASED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",): "tekken",
}
"""llama.cpp's name for each pre-tokenizer, by the rules with which it splits text."""

Json = dict[str, Any]


def describe(writer: gguf.GGUFWriter, tokenizer: Any, size: int, chat: Chat) -> list[str]:
    """`size` is the embedding's number of rows. Returns how llama.cpp's tokens will differ from ours."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model, steps = spec["model"], _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"])
    if model["type"] != "BPE":
        _refuse(f"is of the {model['type']} kind")
    tokens, types = _tokens(spec, size)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    differences = _describe_controls(writer, tokenizer, chat.stop_ids)
    if any(step["type"] == "ByteLevel" for step in steps):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(steps))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        return differences
    if not model["byte_fallback"] or not all(map(_only_marks_spaces, steps)):
        _refuse("is neither byte-level nor in SentencePiece's style")
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores(_scores(tokens, model["merges"]))
    controls = {added["content"] for added in spec["added_tokens"] if added["special"]}
    return differences + _describe_spacing(writer, tokenizer, chat, controls)


def leading_token(tokenizer: Any) -> str:
    """The BOS token if the tokenizer puts it before every text, or else an empty string."""
    adds_bos = tokenizer.backend_tokenizer.encode("").ids[:1] == [tokenizer.bos_token_id]
    return tokenizer.bos_token if adds_bos else ""


def _refuse(fault: str) -> NoReturn:
    raise InputError(
        f"The model's tokenizer {fault}, so llama.cpp would read other tokens than training did. "
        "Use --format transformers, and convert that folder with llama.cpp's own scripts."
    )


def _steps(step: Json | None) -> list[Json]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    parts = step.get("normalizers") or step.get("pretokenizers", [])
    return [inner for part in parts for inner in _steps(part)]


def _tokens(spec: Json, size: int) -> tuple[list[str], list[TokenType]]:
    """A token and its type for each row of the embedding, which may have spare rows or too few."""
    model = spec["model"]
    known = {}
    for text, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and _BYTE.fullmatch(text)
        known[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in spec["added_tokens"]:
        # Gemma lists runs of spaces as added tokens, but its merges are what produce them.
        if added["special"] or not (_SPACE in added["content"] and added["id"] in known):
            kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
            known[added["id"]] = added["content"], kind
    pairs = [known.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    return [text for text, _ in pairs], [kind for _, kind in pairs]


def _describe_controls(writer: gguf.GGUFWriter, tokenizer: Any, stop_ids: list[int]) -> list[str]:
    writer.add_add_bos_token(bool(leading_token(tokenizer)))
    writer.add_add_eos_token(False)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    # Templates print the first stop token as `eos_token`, so it must be the tokenizer's own.
    stops = [index for index in dict.fromkeys([tokenizer.eos_token_id, *stop_ids]) if index is not None]
    places = [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    for index, add in zip(stops, places, strict=False):
        add(index)
    return [
        f"A GGUF file names three stop tokens, so llama.cpp may run past {token}. Give it as a stop string."
        for token in tokenizer.convert_ids_to_tokens(stops[len(places) :])
    ]


def _splitter(steps: list[Json]) -> str:
    rules = []
    for step in steps:
        match step:
            case {"type": "NFC"} | {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}:
                pass
            case {"type": "ByteLevel", "add_prefix_space": False}:
                rules.append("words")
            case {"type": "Digits", "individual_digits": True}:
                rules.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}}:
                rules.append(pattern)
            case _:
                _refuse(f"has a {step['type']} step of its own")
    return _SPLITTERS.get(tuple(rules)) or _refuse("splits words in a way of its own")


def _only_marks_spaces(step: Json) -> bool:
    return step["type"] in ("Prepend", "Metaspace") or step.get("pattern") == {"String": " "}


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """llama.cpp merges the highest-scoring token first, so an earlier merge gets a higher score."""
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _describe_spacing(writer: gguf.GGUFWriter, tokenizer: Any, chat: Chat, controls: set[str]) -> list[str]:
    """llama.cpp adds a space after every control token or after none. Choose from a sample chat."""
    turns = [("user", "One"), ("assistant", "Two")] * 2 if chat.template else [("text", "One")]
    written = chat.write(*turns)
    encoding = tokenizer.backend_tokenizer.encode(written.text, add_special_tokens=False)
    tokens, offsets = encoding.tokens, encoding.offsets
    # For each stretch of text between control tokens, whether tokenizing added a space before it.
    gains = {
        token.startswith(_SPACE) and not written.text.startswith(" ", start)
        for token, before, (start, _) in zip(tokens, [None, *tokens], offsets, strict=False)
        if token not in controls and (before is None or before in controls)
    }
    writer.add_add_space_prefix(gains == {True})
    if len(gains) < 2:
        return []
    return [
        "This tokenizer adds a space after only some of the chat's control tokens, and llama.cpp adds none. "
        "To give it the very tokens of training, send token ids to llama-server's /completion."
    ]

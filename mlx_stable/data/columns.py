"""The column names that are recognised. Within a list, the earliest one present is used."""

import re
from functools import lru_cache

CHAT = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "texts")
QUESTION = ("question", "query", "prompt", "instruction", "problem", "input")
ANSWER = ("answer", "response", "completion", "output", "solution", "target")
CAPTION = ("caption", "text", "description")
LABEL = ("label", "class", "category")
CHOSEN = ("chosen", "chosen_response", "response_chosen")
REJECTED = ("rejected", "rejected_response", "response_rejected")
SYSTEM = ("system", "system_prompt")
IMAGE = (
    *("image", "images", "image_path", "image_paths", "image_file", "image_files", "image_name"),
    *("image_filename", "img", "imgs", "img_path", "img_name", "photo", "photos", "picture", "pictures"),
    *("file_name", "file_names", "image_url", "image_urls", "jpg", "png"),
)
IMAGE_IF_IT_LOOKS_LIKE_ONE = ("filename", "file", "files", "file_path", "filepath", "path", "url", "image_id")
NUMBERED_IMAGE = re.compile(r"(?:image|img)_?(\d{1,3})")
KNOWN = {
    *CHAT,
    *QUESTION,
    *ANSWER,
    *CAPTION,
    *LABEL,
    *CHOSEN,
    *REJECTED,
    *SYSTEM,
    *IMAGE,
    *IMAGE_IF_IT_LOOKS_LIKE_ONE,
}

PROMPT_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w -]*)\}")
"""`{column}` in --prompt. Other braces, as in a JSON example, stay as they are."""


def canonical(name: object) -> str:
    """`Image Path`, `image-path` and `image_path` are one name."""
    return _folded(str(name))


@lru_cache(1024)
def _folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())

"""How to run an export: its files' names, and the llama.cpp command."""

import shlex
from dataclasses import dataclass

from mlx_stable.core.wording import printable
from mlx_stable.export.gguf.images import MARKER

MODEL_FILE, MMPROJ_FILE, LORA_FILE = "model.gguf", "mmproj.gguf", "adapter.gguf"
BASE_FILE = "base.gguf"
TEMPLATE_FILE = "chat_template.jinja"
PHOTO_FILE = "photo.jpg"


@dataclass(frozen=True)
class Usage:
    lora_only: bool
    takes_images: bool
    has_template: bool
    context_length: int
    prompt: str | None
    """The adapter's, as llama.cpp must be given it."""
    flags: tuple[str, ...]
    answer_limit: int
    ollama_caveats: list[str]

    @property
    def model_files(self) -> list[str]:
        """With `lora_only`, the user supplies them."""
        return [BASE_FILE if self.lora_only else MODEL_FILE, *([MMPROJ_FILE] if self.takes_images else [])]

    @property
    def command(self) -> str:
        if self.takes_images:
            words = ["llama-mtmd-cli", "-m", self.model_files[0], "--mmproj", MMPROJ_FILE]
            words += ["--image", ",".join([PHOTO_FILE] * max((self.prompt or "").count(MARKER), 1))]
        elif self.has_template:
            words = ["llama-cli", "-m", self.model_files[0], "--single-turn"]
        else:
            words = ["llama-completion", "-m", self.model_files[0], "-n", str(self.answer_limit)]
        if self.lora_only:
            words += ["--lora", LORA_FILE]
        if self.has_template:
            words += ["--jinja", *(["--chat-template-file", TEMPLATE_FILE] if self.lora_only else [])]
        prompt = self.prompt or ("Describe this image." if self.takes_images else "Hello.")
        # llama.cpp would read a backslash in the prompt as an escape.
        words += [*self.flags, "-c", str(self.context_length), "--temp", "0", "--no-escape"]
        return shlex.join([*words, "-p", printable(prompt)])

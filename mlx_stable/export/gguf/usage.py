"""How to run a GGUF export: its file names, the llama.cpp command, and the card's instructions."""

import re
import shlex

from mlx_stable.core.wording import printable
from mlx_stable.export.card import code_block
from mlx_stable.export.gguf.chat import Chat
from mlx_stable.export.gguf.images import MARKER, ImageHandling
from mlx_stable.export.schema_file import LLAMA_CPP_FLAGS
from mlx_stable.models.images import PHONE_PHOTO
from mlx_stable.processing.tokens import TokenizedRow

MODEL_FILE, MMPROJ_FILE, LORA_FILE = "model.gguf", "mmproj.gguf", "adapter.gguf"
TEMPLATE_FILE = "chat_template.jinja"
_PHOTO_FILE = "photo.jpg"
_SPARE_CONTEXT = 4096
"""Tokens beyond the longest row or photo. A model's full context would cost llama.cpp gigabytes."""


class Usage:
    def __init__(
        self,
        lora_only: bool,
        question: str,
        chat: Chat,
        images: ImageHandling | None,
        rows: list[TokenizedRow],
        max_context: int,
    ) -> None:
        self.lora_only = lora_only
        self._takes_images, self._has_template = images is not None, bool(chat.template)
        self.model_files = ["base.gguf" if lora_only else MODEL_FILE, *([MMPROJ_FILE] if images else [])]
        """With `lora_only`, the user supplies these files."""
        self.prompt = images.prompt_for(question) if images else question
        self.ollama_caveats = _ollama_caveats(lora_only, chat, images)
        self._flags = images.flags if images else ()
        answers = "".join(chat.tokenizer.decode(row.token_ids[row.supervised]) for row in rows)
        if not images and "enable_thinking" in (chat.template or "") and "</think>" not in answers:
            self._flags += ("--reasoning", "off")
        longest = max(len(row.token_ids) for row in rows)
        if recipe := chat.tokenizer.recipe:
            longest = max(longest, recipe.tokens(recipe.plan(PHONE_PHOTO)))
        self.context_length = min(_SPARE_CONTEXT + longest // 1024 * 1024, max_context)

    def command(self, answer_limit: int, has_schema: bool) -> str:
        if self._takes_images:
            words = ["llama-mtmd-cli", "-m", self.model_files[0], "--mmproj", MMPROJ_FILE]
            words += ["--image", ",".join([_PHOTO_FILE] * max(self.prompt.count(MARKER), 1))]
        elif self._has_template:
            words = ["llama-cli", "-m", self.model_files[0], "--single-turn"]
        else:
            words = ["llama-completion", "-m", self.model_files[0], "-n", str(answer_limit)]
        if self.lora_only:
            words += ["--lora", LORA_FILE]
        if self._has_template:
            words += ["--jinja", *(["--chat-template-file", TEMPLATE_FILE] if self.lora_only else [])]
        if has_schema:
            words += LLAMA_CPP_FLAGS
        prompt = self.prompt or ("Describe this image." if self._takes_images else "Hello.")
        # Without --no-escape, llama.cpp would read a backslash in the prompt as an escape.
        words += [*self._flags, "-c", str(self.context_length), "--temp", "0", "--no-escape"]
        return shlex.join([*words, "-p", printable(prompt)])

    def paragraphs(self, command: str, differences: list[str]) -> list[str]:
        """The body of the model card."""
        paragraphs = []
        if self.prompt:
            paragraphs += ["This asks what training asked:", code_block(self.prompt, "text")]
            if MARKER in self.prompt:
                paragraphs.append(f"An image goes in the place of `{MARKER}`.")
            if re.search(r"\{.+\}", self.prompt):
                paragraphs.append("In training, a column's name in braces stood for that column's value.")
        if self.lora_only:
            names = " and ".join(f"`{file}`" for file in self.model_files)
            paragraphs.append(f"Put the base model's GGUF in this folder, as {names}.")
        photo = f", with an image of yours as `{_PHOTO_FILE}`" if self._takes_images else ""
        paragraphs += [
            f"To run it in llama.cpp, in this folder{photo}:",
            code_block(command, "sh"),
            "For Ollama, run `ollama create my-model` in this folder.",
            *self.ollama_caveats,
        ]
        if differences:
            listed = "\n".join(f"- {printable(difference)}" for difference in differences)
            paragraphs += ["Where llama.cpp differs from training:", listed]
        return paragraphs


def _ollama_caveats(lora_only: bool, chat: Chat, images: ImageHandling | None) -> list[str]:
    """The ways in which Ollama does not follow the Modelfile."""
    caveats = []
    if lora_only:
        caveats.append("Ollama 0.34.1 and later take no ADAPTER. For them, export without --lora-only.")
    if images and "--image-min-tokens" in images.flags:
        caveats.append(
            "Ollama gives this model at least 1,024 tokens for an image, whatever training gave it, so its "
            "answers about small photos may differ."
        )
    if re.search("tools|think", chat.template or ""):
        caveats.append(
            "Ollama uses the GGUF's own chat template in place of the Modelfile's, since it has tools or "
            "thinking. If the model can think, Ollama then has it think, unless you pass --think=false."
        )
    return caveats

"""The chat format of training, in the form that llama.cpp needs."""

import json
from typing import Any

from mlx_stable.data.example import Example, Turn
from mlx_stable.export.gguf.images import ImageHandling
from mlx_stable.processing.tokens import RowTokenizer, Written

# llama.cpp hands a template an image as a marker in the text, such as <__media__> or <__media_x1__>.
_FIND_IMAGES = """\
{%- set found = namespace(messages=[], parts=[], marker='') -%}
{%- for message in messages -%}
  {%- if message['content'] is string and message['role'] != 'tool' and not message['tool_calls'] -%}
    {%- set found.parts = [] -%}
    {%- for piece in message['content'].split('<__media') -%}
      {%- set is_image = not loop.first and '__>' in piece -%}
      {%- if is_image -%}
        {%- set found.marker = '<__media' + piece.split('__>')[0] + '__>' -%}
        {%- set found.parts = found.parts + [{'type': 'image'}] -%}
      {%- endif -%}
      {%- set text = piece.split('__>', 1)[1] if is_image else piece if loop.first else '<__media' + piece -%}
      {%- if text or loop.length == 1 -%}
        {%- set found.parts = found.parts + [{'type': 'text', 'text': text}] -%}
      {%- endif -%}
    {%- endfor -%}
    {%- set found.messages = found.messages + [{'role': message['role'], 'content': found.parts}] -%}
  {%- else -%}
    {%- set found.messages = found.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = found.messages -%}
{% set rendered %}
"""


class Chat:
    def __init__(self, tokenizer: RowTokenizer, hf_tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.template: str | None = hf_tokenizer.chat_template
        closing = hf_tokenizer.convert_tokens_to_ids(tokenizer.controls.closing)
        self.stop_ids = sorted(tokenizer.stop_ids, key=lambda token: (token != closing, token))
        """The token that closes a turn comes first, since a GGUF file can name only three."""

    def write(self, *turns: tuple[str, str]) -> Written:
        """Render (role, text) turns as training did."""
        return self.tokenizer.write(Example(tuple(Turn(role, (text,)) for role, text in turns)), [])[0]

    def template_for(self, images: ImageHandling | None) -> str | None:
        """The model's chat template, wrapped where needed to frame an image as training did."""
        if not (self.template and images and images.token):
            return self.template
        token, margin = json.dumps(images.token), json.dumps(images.margin)
        marked = f"rendered.replace({token}, {margin} + found.marker + {margin})"
        # Jinja drops a template's final newline, but would keep it inside the wrapper.
        own = self.template.removesuffix("\n")
        return f"{_FIND_IMAGES}{own}{{% endset %}}{{{{ {marked} if found.marker else rendered }}}}"

"""The chat format of training, in the form that llama.cpp needs."""

import json
from dataclasses import dataclass

from mlx_stable.data.example import Example, Turn
from mlx_stable.export.gguf.images import ImageHandling
from mlx_stable.processing.tokens import RowTokenizer, Written
from mlx_stable.session.session import Session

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


@dataclass(frozen=True)
class Chat:
    template: str | None
    stop_ids: list[int]
    """The most important first."""
    tokenizer: RowTokenizer

    @classmethod
    def of(cls, session: Session) -> "Chat":
        tokenizer = session.tokenizer
        closing = session.folder.tokenizer.convert_tokens_to_ids(tokenizer.controls.closing)
        stop_ids = sorted(tokenizer.stop_ids, key=lambda token: (token != closing, token))
        return cls(session.folder.tokenizer.chat_template, stop_ids, tokenizer)

    def write(self, *turns: tuple[str, str]) -> Written:
        """Roles and their texts, as training wrote them."""
        return self.tokenizer.write(Example(tuple(Turn(role, (text,)) for role, text in turns)), [])[0]

    def template_for(self, images: ImageHandling | None) -> str | None:
        """The model's own, wrapped where needed so that it frames an image as it did in training."""
        if not (self.template and images and images.token):
            return self.template
        token, margin, own = json.dumps(images.token), json.dumps(images.margin), self.template
        marked = f"rendered.replace({token}, {margin} + found.marker + {margin})"
        # Jinja drops the newline that ends a template, which this one no longer does.
        own = own.removesuffix("\n")
        return f"{_FIND_IMAGES}{own}{{% endset %}}{{{{ {marked} if found.marker else rendered }}}}"

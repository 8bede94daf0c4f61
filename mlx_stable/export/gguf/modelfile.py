"""The Modelfile, from which `ollama create` makes a model."""

import json
import re
from typing import Any

from mlx_stable.core.errors import BadRow
from mlx_stable.export.gguf.chat import Chat
from mlx_stable.export.gguf.usage import LORA_FILE, Usage
from mlx_stable.export.gguf.vocabulary import leading_token

_MARK = "\ue000text\ue001"
_PLAIN_TOKEN = re.compile(r'[^"\s]+')


def modelfile(usage: Usage, chat: Chat, tokenizer: Any) -> str:
    stop_tokens = tokenizer.convert_ids_to_tokens(chat.stop_ids)
    lines = [f"# {caveat}" for caveat in usage.ollama_caveats]
    lines += [f"FROM ./{name}" for name in usage.model_files]
    if usage.lora_only:
        lines.append(f"ADAPTER ./{LORA_FILE}")
    if chat.template:
        lines.append(f'TEMPLATE """{_go_template(chat, leading_token(tokenizer))}"""')
    # A Modelfile cannot escape quotes or spaces. The GGUF file names the stop tokens too.
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens if _PLAIN_TOKEN.fullmatch(token)]
    lines += [
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        f"PARAMETER num_ctx {usage.context_length}",
    ]
    if usage.prompt:
        lines.append(f"# The prompt of training, as JSON: {json.dumps(usage.prompt)}")
    return "\n".join(lines) + "\n"


def _go_template(chat: Chat, bos_token: str) -> str:
    """Ollama needs a Go template. Build it from the text that training writes around each turn."""

    def gaps(*roles: str) -> list[str]:
        return chat.write(*((role, _MARK) for role in roles)).text.removeprefix(bos_token).split(_MARK)

    opening, before_answer, after_answer, before_last, _ = gaps("user", "assistant", "user", "assistant")
    try:
        before_system, after_system, *_ = gaps("system", "user", "assistant")
    except BadRow:
        before_system, after_system = opening, "\n\n"
    return (
        f"{{{{ if .System }}}}{_literal(before_system)}{{{{ .System }}}}{_literal(after_system)}"
        f"{{{{ else }}}}{_literal(opening)}{{{{ end }}}}"
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        # The model learned to write the space before its answer.
        f"{{{{ if $last }}}}{_literal(before_last.rstrip(' '))}"
        f"{{{{ else }}}}{_literal(before_answer)}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_literal(after_answer)}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"
    )


def _literal(text: str) -> str:
    """A Go string literal, escaped so that it cannot start an action or close the Modelfile's quotes."""
    spelled = re.sub(r'["\\\x00-\x09\x0b-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", text)
    return '{{ "' + spelled.replace("\n", "\\n") + '" }}'

"""The JSON Schema that an export carries, since other tools constrain answers only when given one."""

from pathlib import Path

from mlx_stable.adapters.record import TrainingRecord
from mlx_stable.core import storage

SCHEMA_FILE = "schema.json"
LLAMA_CPP_FLAGS = ("--json-schema-file", SCHEMA_FILE)


def applies(record: TrainingRecord) -> bool:
    """Whether an answer is JSON from its first character, as llama.cpp's flag demands."""
    return bool(record.form and record.form.schema and not record.form.reasons)


def write(folder: Path, record: TrainingRecord) -> list[str]:
    """Writes the schema if there is one, and returns the card's paragraphs about the form of answers."""
    if record.form is None:
        return []
    if record.form.schema is None:
        return [
            f"mlx_stable lets an answer to training's prompt be only {record.form.task.describe()}. Other "
            "tools give the answers of `mlx-stable predict --unconstrained`."
        ]
    storage.write_json(folder / SCHEMA_FILE, record.form.schema)
    usage = (
        f"llama.cpp follows it when given `{' '.join(LLAMA_CPP_FLAGS)}`, and servers take it as "
        "`response_format`. Without it, a tool gives the answers of `mlx-stable predict --unconstrained`."
    )
    caveat = " This model reasons before it answers, which llama.cpp's flag would prevent."
    return [f"Answers follow the JSON Schema in `{SCHEMA_FILE}`. {usage}{'' if applies(record) else caveat}"]

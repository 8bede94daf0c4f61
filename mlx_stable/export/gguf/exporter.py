"""`export --format gguf`: the checks that need no weights, and the result."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from mlx_stable.adapters.base import SavedWeights
from mlx_stable.core import events
from mlx_stable.core.config import Options
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import install_hint
from mlx_stable.saving.destination import require_free
from mlx_stable.session.session import Session

DEFAULT_TYPE = "q8_0"


def export(options: Options, destination: Path) -> dict[str, Any]:
    options.require("adapter_path", "model_path")
    if find_spec("gguf") is None:
        raise InputError(f"--format gguf needs an extra. {install_hint('gguf')}")
    from mlx_stable.export.gguf import bundle, families

    session = Session(replace(options, dtype="float32"), cast=False)
    saved = cast(SavedWeights, session.saved)
    require_free(destination, options.overwrite, [session.folder.path, saved.path])
    kind = options.gguf_type or DEFAULT_TYPE
    written = bundle.write(session, families.of(session.folder), saved, kind, destination)
    comparison = written.comparison
    events.say(
        f"Wrote {destination} in {kind}. Read back, its logits on {comparison.judged_on} differ by at most "
        f"{comparison.max_difference:.2g}. To run it, in that folder:\n\n    {written.command}"
    )
    return {
        "output_path": str(destination),
        "max_logit_difference": comparison.max_difference,
        "judged_on": comparison.judged_on,
        "precision": kind,
        "rounding_over_effect": {kind: comparison.rounding_over_effect},
        "command": written.command,
        "differences": written.differences,
    }

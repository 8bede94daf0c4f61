"""Export an adapter for PEFT, or merge it into a model for MLX, transformers or llama.cpp."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_stable import command, config
from mlx_stable.options import ExportOptions

EXAMPLE = "mlx-stable export --adapter-path adapters --format merged --output-path my-model"
NAMES = [
    *config.names_in(ExportOptions),
    *(
        "model_path",
        "trust_remote_code",
        "adapter_path",
        "quantize",
        "dataset",
        "split",
        "image_root",
        "overwrite",
    ),
]


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_parser("export", __doc__, EXAMPLE, NAMES)
    parser.add_argument("--output-path", metavar="PATH", help="the folder to write")
    return command.run(parser, argv, _run)


def _run(given: dict[str, Any]) -> command.Result:
    from mlx_stable.adapters.inherit import with_adapter, with_base_of_whole
    from mlx_stable.errors import InputError
    from mlx_stable.exporting import exporter, hub
    from mlx_stable.exporting.gguf import exporter as gguf_exporter

    # A config file's output_path is the run's folder, so only the flag counts.
    if not (destination := given.pop("output_path")):
        raise InputError("--output-path must be given.")
    options = config.Options(**with_adapter(with_base_of_whole(config.gather(given, NAMES))))
    if options.format != "gguf" and (options.gguf_type or options.lora_only):
        raise InputError(
            "--gguf-type and --lora-only apply to --format gguf. Choose that, or leave them out."
        )
    export = gguf_exporter.export if options.format == "gguf" else exporter.export
    if options.push_to_hub:
        hub.require_repository_id(options.push_to_hub)
    elif options.public:
        raise InputError("--public applies to --push-to-hub. Add that, or leave it out.")
    summary = export(options, folder := Path(destination).expanduser())
    if options.push_to_hub:
        summary["url"] = hub.push(folder, options.push_to_hub, options.public, options.overwrite)
    return command.Result(summary)


if __name__ == "__main__":
    sys.exit(main())

"""Label photos, train, review and try an adapter, on a page in your browser."""

import sys
from collections.abc import Sequence
from typing import Any

from mlx_stable.core import config, events
from mlx_stable.core.errors import InputError
from mlx_stable.terminal import command

EXAMPLE = "mlx-stable studio photos/"
DEFAULT_PORT = 8765
_SWITCH_SECONDS = 0.0005
NAMES = [
    *("model_path", "trust_remote_code", "quantize", "dtype", "dataset", "split", "prompt", "task"),
    *("answer_column", "image_column", "box_format", "box_frame", "ignore_columns", "encoding", "image_root"),
    *("fetch_image_urls", "workers", "max_image_size", "max_image_tokens", "no_image_splitting"),
    *("max_memory_gb", "cache_dir", "cache_size_gb"),
]


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.make_data_parser("studio", __doc__, EXAMPLE, NAMES)
    parser.add_argument(
        "--output-path", metavar="PATH", help="the folder for the answers and the runs (default: studio)"
    )
    parser.add_argument(
        "--port",
        type=int,
        metavar="N",
        help=f"0 takes any free port (default: {DEFAULT_PORT}, if it is free)",
    )
    parser.add_argument("--no-browser", action="store_true", help="print the address, and open no browser")
    return command.run(parser, argv, _run)


def _run(flags: dict[str, Any]) -> command.Result:
    # A config file's output_path is a run's folder, so only the flag counts.
    output = flags.pop("output_path")
    port = flags.pop("port")
    opens_browser = not flags.pop("no_browser")
    given = config.gather(flags, NAMES)
    if "dataset" not in given:
        raise InputError(f"Name a folder of photos or a data set, as in: {EXAMPLE}")

    import secrets
    import threading
    import webbrowser

    from mlx_stable.serve import listening
    from mlx_stable.serve.access import LOCAL_HOST
    from mlx_stable.studio.app import make_app
    from mlx_stable.studio.workspace import open_studio

    try:
        listener = listening.bind(LOCAL_HOST, DEFAULT_PORT if port is None else port)
    except InputError:
        if port is not None:
            raise
        listener = listening.bind(LOCAL_HOST, 0)
    with listener, open_studio(given, output) as studio:
        token = secrets.token_urlsafe(24)
        app = make_app(studio, token)
        address = f"{listening.address_of(listener)}/?token={token}"
        events.note(f"Each change is saved in {studio.answers.path}. Ctrl-C stops the studio, but not a run.")
        print(f"The studio is at {address}", flush=True)  # The display would wrap a long address.
        if opens_browser:  # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        # A request gives up Python's lock at each read and write, and would wait 5 ms to get it back.
        sys.setswitchinterval(_SWITCH_SECONDS)
        listening.run(app, listener, studio.model.stop)
    return command.Result({})

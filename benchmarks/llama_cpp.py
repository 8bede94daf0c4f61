"""How often llama.cpp gives our answers, for an adapter that is exported as GGUF.

    mlx-stable eval --adapter-path adapters --dataset photos.csv
    mlx-stable export --adapter-path adapters --format gguf --output-path exported
    python -m benchmarks.llama_cpp exported photos.csv adapters/eval/predictions.jsonl

The CSV has an `image` column. llama-server must be on PATH.
"""

import argparse
import base64
import csv
import http.client
import io
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import common
from mlx_stable.export.gguf.images import MARKER

_HOST = "127.0.0.1"


@dataclass(frozen=True)
class Server:
    port: int

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        with closing(http.client.HTTPConnection(_HOST, self.port, timeout=900)) as connection:
            connection.request("POST" if body else "GET", route, body and json.dumps(body))
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(response.read().decode(errors="replace"))
            return json.load(response)


@contextmanager
def serve(*arguments: object, threads: int = 1) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        server = Server(probe.getsockname()[1])
    usual = ["--host", _HOST, "--port", server.port, "-t", threads, "-np", 1, "--no-warmup", "--cache-ram", 0]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(["llama-server", *map(str, [*usual, *arguments])], stdout=log, stderr=log)
        try:
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(
                        f"llama-server stopped:\n{log.read().decode(errors='replace')[-3000:]}"
                    )
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
            process.wait()


def _is_ready(server: Server) -> bool:
    with suppress(OSError):
        return server.ask("/health")["status"] == "ok"
    return False


def encoded(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def user_turn(question: str, images: list[Image.Image]) -> dict[str, Any]:
    """The images go in the place of a marker in the question, or else first."""
    before, _, after = question.rpartition(MARKER)
    parts: list[dict[str, Any]] = [{"type": "text", "text": before}] if before else []
    parts += [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(one)}"}} for one in images
    ]
    return {"role": "user", "content": [*parts, {"type": "text", "text": after}] if images else question}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("export", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("predictions", type=Path)
    parser.add_argument(
        "--stretch", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"), help="resize each photo first"
    )
    parser.add_argument("--prompt", help="the one in the export's card, if it is not the rows' own")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    with given.dataset.open(newline="") as file:
        photos = [given.dataset.parent / row["image"] for row in csv.DictReader(file)]
    rows = common.read_lines(given.predictions)
    files = ["-m", given.export / "model.gguf", "--mmproj", given.export / "mmproj.gguf"]
    with serve(*files, "-c", 4096, threads=given.threads) as server:
        for row in rows:
            photo = Image.open(photos[row["row"] - 1]).convert("RGB")
            photo = photo.resize(given.stretch, Image.Resampling.LANCZOS) if given.stretch else photo
            turn = user_turn(given.prompt or row["question"], [photo])
            request = {"messages": [turn], "temperature": 0, "max_tokens": 32}
            reply = server.ask("/v1/chat/completions", request)
            row["theirs"] = reply["choices"][0]["message"]["content"].strip()
            print(row["row"], *(repr(row[key]) for key in ("expected", "prediction", "theirs")), flush=True)
    pairs = [("prediction", "theirs"), ("prediction", "expected"), ("theirs", "expected")]
    counts = [sum(row[one] == row[other] for row in rows) for one, other in pairs]
    common.show(["photos", "the same answer", "we are right", "llama.cpp is right"], [[len(rows), *counts]])


if __name__ == "__main__":
    main()

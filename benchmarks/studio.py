"""The studio through its routes: a large grid's times, and the corrections to label TrashNet from nothing.

python -m benchmarks.studio grid WORK --model-path MODEL
python -m benchmarks.studio corrections WORK trashnet/train.csv --cache-dir ~/.cache/mlx_stable
"""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx2
import numpy as np
from PIL import Image

Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_CLASSES = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
_DISTINCT_PHOTOS = 60
_CONNECTIONS = 6
"""As many as a browser opens to one server."""


class Page:
    """Calls the routes as the page does."""

    def __init__(self, http: httpx2.Client) -> None:
        self.http = http

    def call(self, method: str, route: str, **request: Any) -> Json:
        response = self.http.request(method, f"/api/{route}", **request)
        if response.is_error:
            raise SystemExit(f"{route}: {response.text}")
        return response.json()

    def todo(self, size: int = 12) -> list[Json]:
        return self.call("GET", "photos", params={"size": size})["photos"]

    def send(self, action: str, photos: list[Json], answer: Callable[[Json], str]) -> list[Json]:
        changes = [{"id": one["id"], "revision": one["revision"], "answer": answer(one)} for one in photos]
        return self.call("POST", "answers", json={"action": action, "photos": changes})["photos"]

    def wait_for_encoding(self) -> None:
        while (activity := self.call("GET", "state")["activity"])["state"] != "idle":
            if activity["state"] == "failed":
                raise SystemExit(activity["message"])
            time.sleep(1)


@contextmanager
def studio(photos: Path, classes: list[str], flags: list[str]) -> Iterator[Page]:
    """The real command, on an empty output folder."""
    with tempfile.TemporaryDirectory(dir=photos.parent) as output:
        words = [str(photos), "--output-path", output, "--port", "0", "--no-browser", *flags]
        command = [sys.executable, "-m", "mlx_stable", "studio", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                if not (line := process.stdout.readline()):
                    raise SystemExit("The studio did not start.")
                address, token = line.split()[-1].split("/?token=")
                headers = {"Authorization": f"Bearer {token}"}
                with httpx2.Client(base_url=address, headers=headers, timeout=60, trust_env=False) as http:
                    page = Page(http)
                    page.call("PUT", "setup", json={"kind": "label", "classes": classes})
                    yield page
            finally:
                process.terminate()


def write_photos(folder: Path, count: int, width: int) -> None:
    """Links to a few photos. Thumbnails are made for each name, and features once for each content."""
    folder.mkdir(parents=True, exist_ok=True)
    names, random = list(_CLASSES), np.random.default_rng(0)
    paths = [folder / f"{names[number % len(names)]}-{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        if path.exists():
            continue
        if number >= _DISTINCT_PHOTOS:
            path.hardlink_to(paths[number % _DISTINCT_PHOTOS])
            continue
        pixels = random.normal(_CLASSES[names[number % len(names)]], 50, (width * 3 // 16, width // 4, 3))
        picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        picture.resize((width, width * 3 // 4), Image.Resampling.BICUBIC).save(path, quality=90)


def colour_of(photo: Json) -> str:
    return photo["name"].partition("-")[0]


def time_pages(page: Page, title: str, rounds: int) -> None:
    """Each round shows a page with its thumbnails, sets one class, and accepts the page."""
    seconds: dict[str, list[float]] = {
        "a page with its thumbnails": [],
        "an edit": [],
        "accepting a page": [],
    }
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        for _ in range(rounds):
            marks = [time.perf_counter()]
            photos = page.todo()
            for reply in pool.map(page.http.get, [photo["thumbnail"] for photo in photos]):
                reply.raise_for_status()
            marks.append(time.perf_counter())
            photos[:1] = page.send("confirm", photos[:1], colour_of)
            marks.append(time.perf_counter())
            page.send("accept", photos, colour_of)
            marks.append(time.perf_counter())
            for own, taken in zip(seconds.values(), np.diff(marks), strict=True):
                own.append(taken)
    for name, own in seconds.items():
        print(f"| {title} | {name} | {1000 * median(own):.0f} ms | {1000 * max(own):.0f} ms |", flush=True)


def grid(given: argparse.Namespace, flags: list[str]) -> None:
    folder = given.work / f"photos-{given.photos}-{given.width}"
    write_photos(folder, given.photos, given.width)
    rounds = min(20, given.photos // 60)
    with studio(folder, list(_CLASSES), flags) as page:
        print(
            f"| {given.photos:,} photos, {given.width} px wide | what | median | slowest |\n|---|---|---|---|"
        )
        time_pages(page, "from the start", rounds)
        while page.call("GET", "state")["counts"]["todo"] > 24 * rounds + 100:
            page.send("accept", page.todo(100), colour_of)
        is_encoding = page.call("GET", "state")["activity"]["state"] != "idle"
        time_pages(page, "nearly all confirmed" + ", while encoding" * is_encoding, rounds)
        if not given.no_wait:
            page.wait_for_encoding()
            time_pages(page, "nearly all confirmed, all encoded", rounds)


def corrections(given: argparse.Namespace, flags: list[str]) -> None:
    """The person reads each page, presses a key for each answer that is wrong or missing, and accepts it."""
    folder, truth = given.work / "unlabelled", {}
    folder.mkdir(parents=True, exist_ok=True)
    with given.table.open(newline="") as file:
        for number, row in enumerate(csv.DictReader(file)):
            truth[name := f"{number:04}.jpg"] = row["label"]
            shutil.copyfile(given.table.parent / row["image"], folder / name)

    def true_label(photo: Json) -> str:
        return truth[photo["name"]]

    by_page = []
    with studio(folder, sorted(set(truth.values())), flags) as page:
        page.wait_for_encoding()
        while photos := page.todo():
            wrong = [place for place, photo in enumerate(photos) if photo["answer"] != true_label(photo)]
            for place in wrong:
                (photos[place],) = page.send("confirm", [photos[place]], true_label)
            page.send("accept", photos, lambda photo: photo["answer"])
            by_page.append(len(wrong))
        confirmed = page.call("GET", "state")["counts"]["confirmed"]
    print(f"{sum(by_page)} corrections for {confirmed} photos, counting those that had no suggestion.")
    print("By page:", *by_page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cases = parser.add_subparsers(required=True)
    of_grid, of_corrections = cases.add_parser("grid"), cases.add_parser("corrections")
    for case, run in ((of_grid, grid), (of_corrections, corrections)):
        case.set_defaults(run=run)
        case.add_argument("work", type=Path, help="a folder for the photos")
        case.add_argument("--model-path", default=MODEL)
        case.add_argument("--cache-dir", type=Path, help="default: cache/ in the work folder")
    of_grid.add_argument("--photos", type=int, default=10_000)
    of_grid.add_argument("--width", type=int, default=4032, help="of each photo, in pixels")
    of_grid.add_argument("--no-wait", action="store_true", help="leave out the times once all is encoded")
    of_corrections.add_argument("table", type=Path, help="a CSV file with the columns image and label")
    given = parser.parse_args()
    cache = given.cache_dir or given.work / "cache"
    given.run(given, ["--model-path", given.model_path, "--cache-dir", str(cache)])


if __name__ == "__main__":
    main()

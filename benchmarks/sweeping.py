"""A sweep of four learning rates against four separate runs, each from an empty cache."""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.common import MODEL, TRASH_PROMPT, chat, write_rows
from benchmarks.peers import trash_photos

RATES = (1e-4, 2e-4, 5e-4, 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with trashnet/")
    parser.add_argument("--photos", type=int, default=16, help="of which a quarter are held out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work, photos = Path(name), trash_photos(arguments.data / "trashnet", arguments.photos)
        data = write_rows(work / "rows", (chat(image, TRASH_PROMPT, label) for image, label in photos))

        def cold(command: str, **options: object) -> float:
            shutil.rmtree(work / "cache", ignore_errors=True)
            options |= {"model_path": MODEL, "dataset": data, "output_path": work / command}
            return common.ours(work, command, **options, no_image_splitting=True, validation_fraction=0.25)[
                0
            ].seconds

        together = cold("sweep", **{"try": f"learning-rate={','.join(map(str, RATES))}"})
        apart = sum(cold("lora", learning_rate=rate) for rate in RATES)
    common.show(
        ["sweep", "four runs", "ratio"], [[f"{together:.0f} s", f"{apart:.0f} s", f"{together / apart:.2f}"]]
    )


if __name__ == "__main__":
    main()

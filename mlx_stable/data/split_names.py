"""Which files and folders are named as splits."""

import re
from collections.abc import Collection
from pathlib import Path

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_FOLDERS = SPLITS | {"evaluation": "validation", "holdout": "validation", "validate": "validation"}
_FILLER = re.compile("(data)?(set)?|images?|imgs?|photos|pics|split|files|dir")
_IN_A_NAME = re.compile(
    rf"(?<![a-z])({'|'.join(sorted(_FOLDERS, key=len)[::-1])})({_FILLER.pattern})(?![a-z])"
)


def canonical(split: str) -> str:
    return SPLITS.get(split.casefold(), split)


def find(name: str, splits: Collection[str]) -> str | None:
    """The split called `name`, where val, valid and dev all mean validation."""
    return (
        name if name in splits else next((one for one in splits if canonical(one) == canonical(name)), None)
    )


def is_only_a_split(name: str) -> bool:
    """Whether a name such as `train_images` or `val2017` says nothing else."""
    return (found := _parse(name)) is not None and not found[1]


def of_file(file: Path) -> str:
    stem = re.sub(r"-\d+-of-\d+.*", "", Path(file.name.removesuffix(".gz")).stem)
    if stem.casefold() == "metadata":
        return "train"
    words = [word for word in re.split(r"[^a-z]+", stem.casefold()) if word in SPLITS]
    return SPLITS[words[0]] if words else stem


def in_name(name: str) -> str | None:
    """The split in a name such as `instances_val2017`."""
    return found[0] if (found := _parse(name)) else None


def of_folders(folders: list[Path], loose: set[Path]) -> dict[str, list[Path]]:
    """The folders of each split, or {} if they are classes. `loose` folders hold images and no table."""
    parsed = {folder: found for folder in folders if (found := _parse(folder.name))}
    rests = [rest for _, rest in parsed.values()]
    # `train_station` is a class. `flowers_train` is a split, if there is a `flowers_test`.
    named = {
        folder: split
        for folder, (split, rest) in parsed.items()
        if not rest or rests.count(rest) > 1 or folder not in loose
    }
    train = {folder for folder, split in named.items() if split == "train"}
    if not train or (train <= loose and len(loose - set(named)) >= len(named)):
        return {}
    splits: dict[str, list[Path]] = {}
    for folder, split in named.items():
        splits.setdefault(folder.name if folder.name.casefold() in SPLITS else split, []).append(folder)
    return splits


def _parse(name: str) -> tuple[str, list[str]] | None:
    """The split, and the name's other words."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()
    if (found := _IN_A_NAME.search(name)) is None:
        return None
    words = re.split("[^a-z]+", _IN_A_NAME.sub("", name, 1))
    return _FOLDERS[found[1]], [word for word in words if not _FILLER.fullmatch(word)]

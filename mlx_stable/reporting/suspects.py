"""What an audit found, for the terminal and for --json."""

from dataclasses import asdict
from typing import Any

from mlx_stable.core import events
from mlx_stable.core.wording import plural
from mlx_stable.evaluation.audit import MOST_LISTED, Audit, Photo


def summarise(found: Audit) -> dict[str, Any]:
    return {
        "suspects": [
            _place(one.photo) | {"label": one.label, "suggested": one.suggested, "doubt": one.doubt}
            for one in found.suspects
        ],
        "unjudged": found.unjudged or None,
        "near_duplicates": [
            _place(one.photo) | {"similar_to": _place(one.training_photo), "similarity": one.similarity}
            for one in found.near_duplicates
        ],
    }


def _place(photo: Photo) -> dict[str, Any]:
    return {name: value for name, value in asdict(photo).items() if name != "index"}


def show(found: Audit) -> None:
    if found.suspects:
        events.say("\nLabels to look at, the most suspect first:")
        rows = ([s.photo.row, s.photo.image, s.label, s.suggested, f"{s.doubt:.2f}"] for s in found.suspects)
        events.table(["row", "image", "label", "looks like", "doubt"], rows)
    if found.unjudged:
        events.say(f"\n{found.unjudged}")
    elif found.classifier and not found.suspects:
        events.say("\nNo label is suspect.")
    elif not found.classifier:
        events.say("\nLabels are checked where rows with images all ask the same, under --task label.")
    if pairs := found.near_duplicates:
        events.say(f"\n{plural(len(pairs), 'near-duplicate')} of training photos:")
        lines = [[p.photo.split, p.photo.image, p.training_photo.image, f"{p.similarity:.2f}"] for p in pairs]
        events.table(["split", "image", "in training", "similarity"], lines[:MOST_LISTED])
    elif len(found.vectors) > 1:
        events.say("\nNo photo of another split is a near-duplicate of a training photo.")


def mention(found: Audit) -> str:
    """A sentence that points to the report."""
    counts = {"suspect label": len(found.suspects), "near-duplicate": len(found.near_duplicates)}
    named = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    return (f"The report shows {named}. " if named else "") + found.unjudged

"""Uploads an export to the Hugging Face Hub, without local paths or private data."""

import json
import re
from pathlib import Path
from typing import Any

from mlx_stable.adapters.inherit import REPOSITORY_ID
from mlx_stable.adapters.record import SETTINGS_FILE
from mlx_stable.core import events, ownership, storage
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import excerpt, plural
from mlx_stable.export.card import public_name
from mlx_stable.saving.destination import CARD_FILE

_ALSO_SHARED = re.compile(rf"{re.escape(SETTINGS_FILE)}|Modelfile|.*\.(gguf|tiktoken)")
_REMOTE_CODE = re.compile(r"(modeling|configuration|tokenization|(image_)?processing)_\w+\.py")
_PATH_KEY = re.compile(r".*(name_or_path|_file|_path|_dir|_tower)|base_model")
_LOCAL_PATH = re.compile(r"(/|~/|\.\.?/|[A-Z]:\\).+")


def require_repository_id(name: str) -> None:
    if not REPOSITORY_ID.fullmatch(name):
        raise InputError(f"--push-to-hub is {excerpt(name)}. Write it as OWNER/NAME.")


def push(folder: Path, repository: str, is_public: bool, overwrite: bool) -> str:
    """Returns the repository's URL."""
    import httpx2
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    exported = storage.read_json_object(folder / ownership.EXPORT_MANIFEST)["exported_files"]
    names, api = sorted(filter(_is_shared, exported)), HfApi()
    try:
        stale = [name for name in _claim(api, repository, is_public, overwrite) if name not in names]
        operations: list[Any] = [
            *(CommitOperationDelete(name) for name in stale),
            *(CommitOperationAdd(name, _without_private_parts(folder / name)) for name in names),
        ]
        api.create_commit(repository, operations, commit_message="Upload an export of mlx_stable")
    except InputError as error:
        raise InputError(f"{error} The export is in {folder}.") from error
    except (OSError, ValueError, httpx2.HTTPError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"The export is in {folder}, but did not reach {repository} ({cause}). Run `hf auth login` with "
            "a token that can write, and then this command again with --overwrite."
        ) from error
    events.say(f"Uploaded {plural(len(names), 'file')} to {api.endpoint}/{repository}.")
    return f"{api.endpoint}/{repository}"


def _claim(api: Any, repository: str, is_public: bool, overwrite: bool) -> list[str]:
    """Creates the repository, or returns the files of an earlier export in it."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        api.create_repo(repository, private=not is_public)
        return []
    except HfHubHTTPError as error:
        # 409 means that the repository exists. With 403, the token may still be able to write to it.
        if error.response.status_code not in (403, 409):
            raise
    found = api.model_info(repository)
    if not (found.private or is_public):
        raise InputError(
            f"{repository} exists, and is public. Pass --public to upload there, or choose a new name."
        )
    if found.private and is_public:
        events.warn(f"{repository} exists, and stays private. Its settings page can make it public.")
    earlier = [file.rfilename for file in found.siblings or () if _is_shared(file.rfilename)]
    if earlier and not overwrite:
        raise InputError(f"{repository} already holds {earlier[0]}. Pass --overwrite, or choose a new name.")
    # Without a file that only our exports have, the files are someone else's and must stay.
    return earlier if {SETTINGS_FILE, "Modelfile"} & set(earlier) else []


def _is_shared(name: str) -> bool:
    """Allow only known names: an export copies the small files of a model's folder, whatever they are."""
    return any(kind.fullmatch(name) for kind in (ownership.MODEL_FILES, _ALSO_SHARED, _REMOTE_CODE))


def _without_private_parts(file: Path) -> Path | bytes:
    if file.name == CARD_FILE:  # The Hub refuses a base_model that is not a Hub id.
        return re.sub(rb"(?m)\A(---\n)base_model: [^/\n]*\n", rb"\1", file.read_bytes())
    if file.name == SETTINGS_FILE:  # The data's hashes would reveal which photos were trained on.
        settings = storage.read_json_object(file)
        return storage.json_bytes({key: value for key, value in settings.items() if key != "data_history"})
    if not file.name.endswith(("config.json", "_map.json")):
        return file
    content = storage.read_json_object(file)
    public = _hide_paths("", content)
    return file if public == content else json.dumps(public, indent=2).encode()


def _hide_paths(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _hide_paths(name, item) for name, item in value.items()}
    if not isinstance(value, str):
        return [_hide_paths(key, item) for item in value] if isinstance(value, list) else value
    is_path = _LOCAL_PATH.fullmatch(value) and (_PATH_KEY.fullmatch(key) or value.count("/") > 1)
    is_local_base = key == "base_model_name_or_path" and Path(value).is_dir()
    if key == "base_model_name_or_path" and (is_path or is_local_base) and "/" not in public_name(value):
        events.warn(
            "The base model is a folder here, so the upload gives only its name. Whoever loads the adapter "
            "must give the model too."
        )
    return public_name(value) if is_path or is_local_base else value

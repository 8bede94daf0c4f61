"""Downloads from the Hugging Face Hub, with a message for each way in which one fails."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from mlx_stable.core import events
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import gigabytes


def download(
    repository: str, patterns: Sequence[str], if_absent: str, revision: str | None = None, quiet: bool = True
) -> Path:
    """`if_absent` is the message for a name that the Hub does not know. It may contain `{cause}`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if not quiet:
        _announce_size(repository, patterns, revision)
    try:
        with explaining_failures(repository), disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(if_absent.replace("{cause}", _first_line(error))) from error


def _announce_size(repository: str, patterns: Sequence[str], revision: str | None) -> None:
    import httpx2
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    # If the Hub does not answer, the download itself fails next, and explains why.
    with suppress(OSError, ValueError, httpx2.HTTPError), disable_progress_bars():
        files = snapshot_download(repository, revision=revision, allow_patterns=list(patterns), dry_run=True)
        if size := sum(file.file_size or 0 for file in files if file.will_download):
            events.note(f"Downloading {gigabytes(size)} of {repository} to {constants.HF_HUB_CACHE}, once.")


@contextmanager
def explaining_failures(repository: str) -> Iterator[None]:
    """Explain failures other than a wrong name, which the libraries often wrap in another error."""
    import httpx2
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except Exception as error:
        for cause in _chain(error):
            if isinstance(cause, GatedRepoError):
                raise InputError(
                    f"{repository} is gated. Accept its licence on its page of the Hugging Face Hub, run "
                    "`hf auth login`, and try again."
                ) from error
            if isinstance(cause, OSError) and cause.errno == errno.ENOSPC:
                raise InputError(
                    f"The disk is too full to download {repository}. Make room, or move HF_HOME."
                ) from error
            # With no connection at all, the name may be a mistyped path, which the caller's message covers.
            is_offline = cause is not error and isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
            if isinstance(cause, httpx2.RequestError) and not is_offline:
                raise InputError(
                    f"The download of {repository} broke off ({_first_line(cause)}). Check the connection, "
                    "and run the command again. The files that arrived are kept."
                ) from error
        raise


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]

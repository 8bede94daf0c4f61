"""Unpacks a .zip or .tar file into the cache, once."""

import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from mlx_stable.core import events, ownership, storage
from mlx_stable.core.errors import InputError
from mlx_stable.core.wording import gigabytes
from mlx_stable.data import limits

_ENDING = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))\Z", re.I)
_BLOCK_BYTES = 4096
"""The least that a member counts for, so that endless empty files reach the limit too."""
_HEADER_BYTES = 1 << 20
_HEADERS = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)
_UTF8_NAME = 0x800
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
    KeyError,
)


def is_archive(path: Path) -> bool:
    return bool(_ENDING.search(path.name))


def stem(path: Path) -> str:
    return _ENDING.sub("", path.name)


def unpack(path: Path, cache_dir: Path, encoding: str | None) -> Path:
    """The folder with the archive's files. It appears whole or not at all, and has the archive's name."""
    status = path.stat()
    key = storage.digest_values(
        str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, encoding
    )
    home = cache_dir / "archives" / key
    if (target := home / path.name).is_dir():
        return target
    try:
        with ownership.scratch_folder(home.parent) as scratch, events.phase(f"Unpacking {path}"):
            (folder := scratch / key / path.name).mkdir(parents=True)
            room = _Room(path, limits.most_unpacked(status.st_size), shutil.disk_usage(scratch).free)
            if path.suffix.lower() == ".zip":
                _unzip(path, folder, room, encoding)
            else:
                _untar(path, folder, room)
            try:
                (scratch / key).rename(home)
            except OSError:
                if not target.is_dir():  # Another process may have unpacked the same archive meanwhile.
                    raise
    except InputError:
        raise
    except tarfile.FilterError as error:
        raise InputError(
            f"{path} is not safe to unpack ({error}). Pack it again, with plain files only."
        ) from error
    except _DAMAGE as error:
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends too soon"
        raise InputError(
            f"Cannot unpack {path} ({cause}). Download or pack it again, without a password."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot unpack {path} into {home.parent} ({error}). Check the file, and --cache-dir."
        ) from error
    events.note(f"Unpacked {path} into {target}.")
    return target


class _Room:
    """Counts members before they are written. Neither library writes more than a member's stated size."""

    def __init__(self, path: Path, most: int, free: int) -> None:
        self._path, self._most, self._free = path, most, free
        self._used = 0

    def take(self, size: int) -> None:
        self._used += max(size, _BLOCK_BYTES)
        if self._used > self._most:
            raise InputError(
                f"{self._path} unpacks to more than the limit of {self._most // 10**6:,} MB for a file "
                "of its size. If it really holds that much, unpack it and name the folder with --dataset."
            )
        if self._used > self._free:
            raise InputError(
                f"{self._path} needs more than the {gigabytes(self._free)} that the cache's disk has free. "
                "Make room, or choose another --cache-dir."
            )


def _unzip(path: Path, folder: Path, room: _Room, encoding: str | None) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            room.take(member.file_size)
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # zipfile sets no bound on the memory that the other methods take.
                raise InputError(
                    f"{path} is not compressed in the usual way. Unpack it, and name the folder."
                )
            if not member.flag_bits & _UTF8_NAME:  # macOS writes UTF-8 names without saying so.
                with suppress(UnicodeError):
                    member.filename = member.filename.encode("cp437").decode(encoding or "utf-8")
            member.filename = member.filename.replace("\\", "/")  # As PowerShell writes them.
        archive.extractall(folder, archive.infolist())


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It would read a header of any stated size into memory."""
        if self.type in _HEADERS and self.size > _HEADER_BYTES:
            raise ValueError(f"a header is over the limit of {_HEADER_BYTES >> 20} MB")
        return super()._proc_member(archive)  # type: ignore[misc]


def _untar(path: Path, folder: Path, room: _Room) -> None:
    with tarfile.open(path, tarinfo=_Member) as archive:
        for member in archive:
            room.take(member.size + len(member.name) + len(str(member.pax_headers)))
            archive.extract(member, folder, filter="data")

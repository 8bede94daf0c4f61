import gzip
import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from mlx_stable.data import limits
from tests.data.exports import BOX_EXPORTS, PHOTO, Checked, write
from tests.helpers import succeed


def tar(path, *members):
    """Each member is its bytes, and the attributes of its header."""
    with tarfile.open(path, "w:gz") as archive:
        for content, attributes in members:
            header = tarfile.TarInfo()
            for name, value in ({"size": len(content)} | attributes).items():
                setattr(header, name, value)
            archive.addfile(header, io.BytesIO(content))
    return path


def unpacked():
    return list(Path("cache/mlx_stable/archives").iterdir())


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
@pytest.mark.parametrize("files", [{"sign.txt": "A red sign."}, BOX_EXPORTS["CVAT"]])
def test_an_archive_reads_as_its_folder(kind, files):
    folder = write({"sign.png": PHOTO} | files)
    assert Checked(shutil.make_archive("data", kind, folder)).rows == Checked(folder).rows != []


def test_an_archive_is_unpacked_once_until_it_changes(capsys):
    path = shutil.make_archive("data", "zip", ".", write({"sign.png": PHOTO, "sign.txt": "old"}))
    assert (Checked(path).learned, Checked(path).learned) == (["old"], ["old"])
    assert capsys.readouterr().err.count("Unpacked") == 1
    shutil.make_archive("data", "zip", ".", write({"sign.txt": "new"}))
    assert Checked(path).learned == ["new"]


def test_predict_answers_for_the_photos_in_an_archive(smol):
    path = shutil.make_archive("new", "zip", write({"1.png": PHOTO, "2.png": PHOTO}))
    assert succeed("predict", path, model_path=smol.path, prompt="What?", max_new_tokens=1)["answered"] == 2


def test_a_zip_from_windows_or_a_mac():
    photo = Path(write({"1.png": PHOTO}), "1.png").read_bytes()
    with zipfile.ZipFile("data.zip", "w") as archive:
        for name in ("pets\\cafXX\\1.png", "pets/dog/1.png", "__MACOSX/pets/dog/._1.png"):
            archive.writestr(name, photo)
    Path("data.zip").write_bytes(Path("data.zip").read_bytes().replace(b"cafXX", "café".encode()))
    assert Checked("data.zip").learned == ["café", "dog"]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"0.cls": "7", "0.json": {"width": 100}}, "7"),
        ({"0.txt": "A sign.", "0.json": {"width": 100}}, "A sign."),
        ({"0.json": {"question": "Q", "answer": "A"}}, "A"),
    ],
)
def test_webdataset_shards_are_joined_by_split(answer, expected):
    for name in ("train-000000", "train-000001", "val-000000"):
        shutil.make_archive(f"shards/{name}", "tar", write({"0.jpg": PHOTO} | answer))
    found = Checked("shards")
    assert (found.learned, found.splits) == ([expected] * 3, ["train", "train", "validation"])


@pytest.mark.parametrize(
    "attributes",
    [{"name": "../../../../../../out.txt"}, {"name": "a", "type": tarfile.SYMTYPE, "linkname": "/tmp"}],
)
def test_a_member_that_leaves_the_folder_is_refused(attributes):
    assert "not safe to unpack" in Checked(tar("a.tgz", (b"", attributes))).error
    assert (unpacked(), Path("out.txt").exists()) == ([], False)


def test_an_archive_that_unpacks_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 100_000)
    monkeypatch.setattr(limits, "UNPACKED_RATIO", 2)
    with zipfile.ZipFile("large.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", bytes(200_000))
    tar("large.tgz", (bytes(200_000), {"name": "a.txt"}))
    tar("many.tgz", *((b"", {"name": str(number)}) for number in range(100)))
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 4 * 10**9
    Path("header.tgz").write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT) + bytes(10_000)))
    for name in ("large.zip", "large.tgz", "many.tgz", "header.tgz"):
        assert "the limit of" in Checked(name).error, name
    assert unpacked() == []


def test_damaged_and_nested_archives_are_explained():
    whole = Path(shutil.make_archive("in/data", "gztar", write({"sign.png": PHOTO}))).read_bytes()
    for name, content in {"a.zip": b"PK", "a.tar": b"text", "a.tgz": whole[: len(whole) // 2]}.items():
        Path(name).write_bytes(content)
        assert f"Cannot unpack {name}" in Checked(name).error
    assert "only more archives" in Checked(shutil.make_archive("outer", "zip", "in")).error
    with zipfile.ZipFile("b.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.txt", "text")
    assert "not compressed in the usual way" in Checked("b.zip").error
    assert "does not exist" in Checked("absent.zip").error

import io
import struct
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mlx_stable.core.errors import BadRow
from mlx_stable.data import images, limits
from tests.helpers import command, picture, succeed, write_jsonl

DOWN, ACROSS = np.indices((32, 48))
SCENE = np.stack([DOWN * 7, ACROSS * 5, 200 - DOWN * 3], axis=-1).astype(np.uint8)


def saved(image, kind, **how):
    buffer = io.BytesIO()
    image.save(buffer, kind, **how)
    return buffer.getvalue()


def decoded(content):
    pixels = images.decode(content, "it")
    assert images.verified_size(content, "it") == pixels.shape[:2]
    return pixels.astype(int)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("JPEG", "RGB"),
        ("JPEG", "CMYK"),
        ("PNG", "P"),
        ("WEBP", "RGB"),
        ("AVIF", "RGB"),
        ("TIFF", "RGB"),
        ("HEIF", "RGB"),
    ],
)
def test_formats(kind, mode):
    image = Image.fromarray(SCENE).quantize() if mode == "P" else Image.fromarray(SCENE).convert(mode)
    assert np.abs(decoded(saved(image, kind)) - SCENE).mean() < 5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(kind, orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    assert (
        np.abs(
            decoded(saved(Image.fromarray(np.rot90(SCENE, turns)), kind, exif=exif.tobytes())) - SCENE
        ).mean()
        < 5
    )


def test_alpha_lies_over_white():
    rgba = np.array([[[0, 0, 0, 0], [255, 0, 0, 128], [0, 0, 255, 255]]], np.uint8)
    assert decoded(saved(Image.fromarray(rgba), "PNG")).tolist() == [
        [[255, 255, 255], [255, 127, 127], [0, 0, 255]]
    ]
    assert decoded(saved(Image.new("P", (1, 1)), "PNG", transparency=0)).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_16_bits_are_scaled_and_not_clipped(kind):
    grey = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert decoded(saved(grey, kind)).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


def test_odd_sizes_and_a_wrong_extension_train(smol):
    picture(size=(198, 24)).save("strip.jpg", "PNG")
    Image.new("RGB", (4032, 3024), "teal").save("large.png", "JPEG")
    rows = write_jsonl(
        Path("rows.jsonl"), [{"image": name, "caption": "x"} for name in ("strip.jpg", "large.png")]
    )
    assert succeed("lora", model_path=smol.path, dataset=rows, steps=1)["images_encoded"] == 2


def test_a_huge_image_is_refused_from_its_header():
    content = bytearray(saved(Image.new("L", (1, 1)), "PNG"))
    content[16:24] = struct.pack(">II", 12_000, 12_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(BadRow, match="120 megapixels"):
        images.decode(bytes(content), "it")


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(404 if self.path == "/gone.png" else 200)
            self.end_headers()
            time.sleep(1.5 * (self.path == "/slow.png"))
            bodies = {"/big.png": bytes(200_000), "/page.png": b"<html>", "/slow.png": b""}
            self.wfile.write(bodies.get(self.path, saved(picture(), "PNG")))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{own.server_port}", requests
        own.shutdown()


def test_urls_are_fetched_only_on_request_and_only_once(server):
    address, requests = server
    rows = write_jsonl(
        Path("rows.jsonl"), [{"image": f"{address}/cat.png", "caption": text} for text in "ab"]
    )
    assert "--fetch-image-urls" in command("check", dataset=rows)[1]["problems"][0]["message"]
    assert requests == []
    for _ in range(2):
        assert succeed("check", dataset=rows, fetch_image_urls=True)["images"] == 2
    assert requests == ["/cat.png"]


@pytest.mark.parametrize(
    ("name", "words"),
    [("gone", "404"), ("big", "over the limit"), ("slow", "timed out"), ("page", "not an image")],
)
def test_a_failed_download_is_a_problem_of_its_row(server, monkeypatch, name, words):
    monkeypatch.setattr(limits, "DOWNLOAD_BYTES", 100_000)
    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 1 if name == "slow" else 20)
    rows = write_jsonl(Path("rows.jsonl"), [{"image": f"{server[0]}/{name}.png", "caption": "a"}])
    (problem,) = command("check", dataset=rows, fetch_image_urls=True)[1]["problems"]
    assert (problem["row"], words in problem["message"]) == (1, True)

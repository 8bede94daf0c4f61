"""Against a stand-in for the Hub, on this machine."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

import mlx_stable
from tests.helpers import command, succeed

COMMIT = "a" * 40


class StandIn(BaseHTTPRequestHandler):
    """Holds the one repository me/it."""

    def log_message(self, *_):
        pass

    def reply(self, content, status=200):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": COMMIT,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            if hub.created:
                return self.reply({"error": "exists"}, 409)
            hub.created = json.loads(body)
            return self.reply({"url": f"{constants.ENDPOINT}/me/it"})
        if "/preupload/" in self.path:
            listed = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                for f in json.loads(body)["files"]
            ]
            return self.reply({"files": listed})
        for line in map(json.loads, body.splitlines()) if "/commit/" in self.path else ():
            if line["key"] == "file":
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
        return self.reply({"commitUrl": f"{constants.ENDPOINT}/me/it/commit/{COMMIT}", "commitOid": COMMIT})

    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        if "/me/it" not in self.path or ("/resolve/" in self.path and name not in hub.files):
            return self.reply({"error": "not found"}, 404)
        if "/resolve/" in self.path:
            return self.reply(hub.files[name])
        if "/tree/" in self.path:
            return self.reply(
                [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in hub.files.items()
                ]
            )
        siblings = [{"rfilename": name} for name in hub.files]
        return self.reply({"id": "me/it", "sha": COMMIT, "private": is_private(hub), "siblings": siblings})

    do_HEAD = do_GET


def is_private(hub):
    return hub.created.get("private") or hub.created.get("visibility") == "private"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    server.created, server.files, address = None, {}, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setenv("HF_TOKEN", "hf_stand_in")
    yield server
    server.shutdown()


def push(kind, **options):
    return command(
        "export", adapter_path="run", format=kind, output_path=kind, push_to_hub="me/it", **options
    )


def test_an_upload_is_private_and_says_nothing_of_this_machine(hub, smol, train, colours, tmp_path):
    base = shutil.copytree(smol.path, tmp_path / "base")
    (base / "notes.txt").write_text("mine")
    (base / "config.json").write_text(
        json.dumps(json.loads((base / "config.json").read_text()) | {"_name_or_path": str(base)})
    )
    train(model_path=base, steps=1, no_image_splitting=True)
    assert push("merged")[1]["url"].endswith("/me/it")
    assert (is_private(hub), "model.safetensors" in hub.files, "notes.txt" in hub.files) == (
        True,
        True,
        False,
    )
    assert "data_history" in Path("merged/training_settings.json").read_text()
    assert b"data_history" not in hub.files["training_settings.json"]
    assert "'me/it'" in hub.files["README.md"].decode()
    assert not any(str(tmp_path.parent).encode() in content for content in hub.files.values())

    assert "--overwrite" in push("peft")[1]["error"]
    assert push("peft", overwrite=True)[0] == 0
    assert not {"model.safetensors", "config.json", "export.json"} & hub.files.keys()
    assert not any(str(tmp_path.parent).encode() in content for content in hub.files.values())

    photo, short = str(colours.with_name("0.png")), {"max_new_tokens": 3}
    (row,) = succeed("predict", photo, adapter_path="me/it", model_path=base, **short)["predictions"]
    assert row == succeed("predict", photo, adapter_path="run", **short)["predictions"][0]
    assert mlx_stable.load_model("me/it").generate(images=[photo], **short) == row["answer"]
    assert "did not provide" in command("predict", photo, adapter_path="me/other")[1]["error"]


def test_only_a_public_upload_goes_to_a_public_repository(hub, train):
    train(steps=1)
    assert (push("peft", public=True)[0], is_private(hub)) == (0, False)
    hub.files.clear()
    assert ("--public" in push("peft", overwrite=True)[1]["error"], hub.files) == (True, {})
    assert Path("peft/README.md").exists()

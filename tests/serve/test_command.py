"""Starting and stopping."""

import json
import os
import re
import shutil
import signal
from contextlib import closing
from pathlib import Path

import httpx2
import pytest

from mlx_stable.serve import listening
from mlx_stable.serve.access import KEY_VARIABLE
from tests import processes
from tests.helpers import command
from tests.serve.clients import png, running, wait_until


def refusal(*words, **options):
    status, result = command("serve", *words, **{"port": 0} | options)
    assert status == 2
    return result["error"]


def edited(adapter, name, **changes):
    path = shutil.copytree(adapter, Path(name)) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return name


def test_a_bad_start_names_its_fix(adapters, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    first = "--adapter-path", adapters[0]
    assert "--adapter-path or --model-path" in refusal()
    assert KEY_VARIABLE in refusal(*first, host="0.0.0.0")
    assert "given twice" in refusal(*first, *first)
    assert "--port is 70000" in refusal(*first, port=70_000)
    with closing(listening.bind("127.0.0.1", 0)) as taken:
        assert "is in use" in refusal(*first, port=taken.getsockname()[1])
    assert "another base model" in refusal(
        *first, adapter_path=edited(adapters[0], "a", base_fingerprint="0")
    )
    quantized = edited(adapters[0], "b", base_quantization={"layer": {"bits": 4, "group_size": 64}})
    assert "quantized in different ways" in refusal(*first, adapter_path=quantized)


def test_a_prompt_with_a_column_takes_it_from_the_form(adapters):
    with running(adapters[:1], prompt="Is it {shade}?", max_new_tokens=3) as server:
        assert "needs a value for {shade}" in server.predict(png()).json()["error"]["message"]
        row = server.predict(png(), shade="dark").json()
        assert (row["shade"], row["answer"]) == ("dark", server.text("Is it dark?", png()))


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGHUP, marks=pytest.mark.exhaustive)])
def test_the_command_serves_until_a_signal(adapters, number):
    log = Path("log")
    words = ["--adapter-path", adapters[0], "--port", "0"]
    child = processes.start(words, log, {KEY_VARIABLE: "secret"}, command="serve")
    try:
        wait_until(lambda: not child.is_alive() or (log.exists() and "Ctrl-C" in log.read_text()))
        address = re.search(r"http://[\d.:]+", log.read_text())[0]
        with httpx2.Client(base_url=address, trust_env=False) as http:
            photo = {"image": ("a.png", png())}
            assert http.post("/predict", files=photo).status_code == 401
            assert http.post("/predict", files=photo, headers={"authorization": "Bearer secret"}).is_success
    finally:
        os.kill(child.pid, number)
    assert processes.finish(child) == 128 + number
    assert "Traceback" not in log.read_text() and "secret" not in log.read_text()

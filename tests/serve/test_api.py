"""What a client sees: answers, their shapes, and refusals."""

import json
import math
import tempfile
from pathlib import Path

import openai
import pytest

import mlx_stable
from mlx_stable.serve.access import Access
from tests.helpers import QUESTION, succeed
from tests.serve.clients import image_part, listening_for, png, user

FREE = "Tell a story."
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["big", "small"]}, "new": {"type": "boolean"}},
    "required": ["size", "new"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}


@pytest.mark.parametrize(("place", "model", "prompt"), [(0, "labels", QUESTION), (1, "fields", "Read it.")])
def test_every_way_of_asking_gives_predicts_answer(server, adapters, place, model, prompt):
    Path("photo.png").write_bytes(photo := png(5, colour=(40, 200, 40)))
    (row,) = succeed("predict", "photo.png", adapter_path=adapters[place], max_new_tokens=24)["predictions"]
    found = server.predict(photo, model=model).json()
    assert list(found) == list(row) and "review" in row
    for name, cell in row.items():
        is_figure = cell is not None and ("confidence" in name or name == "probabilities")
        assert found[name] == (pytest.approx(cell, rel=1e-3) if is_figure else cell)
    replies = [server.ask(*parts, model=model) for parts in ([photo], [prompt, photo], [photo, prompt])]
    assert {reply.choices[0].message.content for reply in replies} == {row["answer"]}
    assert len({reply.usage.prompt_tokens for reply in replies}) == 1


def test_a_row_is_calibrated_and_marks_an_unfamiliar_photo(server):
    row = server.predict(png(colour=(215, 215, 45)), model="labels").json()
    assert "unfamiliar" in row["review"] and 0 < row["calibrated_confidence"] < 1


def test_a_chat_and_a_seeded_draw_are_those_of_generate(server, adapters):
    model = mlx_stable.load_model(adapters[0], dtype="float32")
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hello to you"},
        {"role": "user", "content": FREE},
    ]
    for drawn in ({}, {"temperature": 1.5, "top_p": 0.9, "seed": 7}):
        reply = server.openai.chat.completions.create(model="labels", messages=chat, max_tokens=6, **drawn)
        assert reply.choices[0].message.content == model.generate(chat, max_new_tokens=6, **drawn)
    assert server.text(FREE, png(), max_tokens=6) == model.generate(FREE, png(), max_new_tokens=6)


def test_a_stream_adds_up_to_the_whole_reply_and_stops_where_it_does(server):
    asked = {"model": "fields", "logprobs": True, "temperature": 2, "seed": 3}
    text = server.text(FREE, **asked)
    stop = text[8:12]
    for more, expected in (({}, text), ({"stop": stop}, text[: text.index(stop)])):
        whole = server.ask(FREE, **asked, **more)
        *chunks, last = server.ask(FREE, **asked, **more, stream=True, stream_options={"include_usage": True})
        choices = [chunk.choices[0] for chunk in chunks]
        assert "".join(one.delta.content or "" for one in choices) == expected
        assert whole.choices[0].message.content == expected
        tokens = [token for one in choices if one.logprobs for token in one.logprobs.content]
        assert tokens == whole.choices[0].logprobs.content
        assert (choices[-1].finish_reason, last.usage) == (whole.choices[0].finish_reason, whole.usage)
        assert len(chunks) > 3
    assert choices[-1].finish_reason == "stop" and last.usage.completion_tokens < 24


def test_a_schema_holds_the_answer_and_logprobs_stay_the_models_own(server):
    asked = {"logprobs": True, "top_logprobs": 3, "max_tokens": 60}
    held, free = (server.ask(FREE, **asked, **more).choices[0] for more in ({"response_format": FORMAT}, {}))
    assert list(json.loads(held.message.content)) == ["size", "new"]
    tokens = held.logprobs.content
    assert b"".join(bytes(one.bytes) for one in tokens).decode().strip() == held.message.content
    assert tokens[0].top_logprobs == free.logprobs.content[0].top_logprobs
    assert any(one.logprob < one.top_logprobs[0].logprob for one in tokens)
    for one in tokens:
        scores = [other.logprob for other in one.top_logprobs]
        assert len(scores) == 3 and scores == sorted(scores, reverse=True) and sum(map(math.exp, scores)) < 1
    assert all(one.token == one.top_logprobs[0].token for one in free.logprobs.content)


def test_json_object_keeps_the_adapters_schema_for_its_own_prompt(server):
    any_object = {"response_format": {"type": "json_object"}}
    assert server.text(png(), model="fields", **any_object) == server.text(png(), model="fields")
    assert server.text(png(), **any_object).startswith("{")
    assert server.text(png(), response_format={"type": "text"}) in ("red", "green", "blue")


def test_models_are_listed_and_chosen_by_name(server):
    assert [model.id for model in server.openai.models.list()] == ["labels", "fields"]
    assert server.openai.models.retrieve("fields").id == "fields"
    with pytest.raises(openai.NotFoundError, match="Choose from: labels, fields") as caught:
        server.ask(FREE, model="gpt")
    assert caught.value.code == "model_not_found"
    assert "model must be given" in server.predict(png()).json()["error"]["message"]


def test_defaults_and_harmless_parameters_are_accepted(server):
    harmless = {"n": 1, "user": "me", "frequency_penalty": 0.0, "tools": [], "seed": None, "logit_bias": {}}
    assert server.text(png(), **harmless) == server.text(png())


def with_url(url):
    return {"messages": [{"role": "user", "content": [image_part(url)]}]}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


BAD = [
    ({"n": 2}, "n is 2"),
    ({"presence_penalty": 0.5}, "does not implement"),
    ({"tools": [{"type": "function"}]}, "does not implement"),
    ({"temperatur": 1}, "Did you mean 'temperature'"),
    ({"temperature": "hot"}, "temperature is 'hot'"),
    ({"temperature": math.nan}, "temperature is nan"),
    ({"max_tokens": 0}, "max_tokens is 0"),
    ({"max_tokens": 10**9}, "Lower max_tokens"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"stop": [""]}, "stop[0]"),
    ({"messages": []}, "messages is []"),
    ({"messages": [{"role": "tool", "content": "1"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text must"),
    ({"messages": [*user("Hi"), {"role": "assistant", "content": "Hi"}]}, "last message"),
    ({"messages": user(" ")}, "no question"),
    ({"messages": user("\ud800")}, "not valid UTF-8"),
    ({"messages": user("word " * 40_000)}, "longer than the model's context"),
    ({"messages": user(b"no photo")}, "not an image"),
    ({"messages": user(png()[:200])}, "truncated or damaged"),
    ({"messages": user(FREE, *[png()] * 33)}, "limit of 32 images"),
    ({"messages": user("What is <img>own.png</img>?")}, "reads no file"),
    (with_url("own.png"), "must be a data URI"),
    (with_url("data:image/png;base64,A"), "no valid base64"),
    (with_schema({"type": "nothing"}), "cannot be followed"),
    (with_schema({"$ref": "own.json"}), "names another document"),
    ({"response_format": {"type": "json_schema"}}, "needs json_schema"),
]


def test_a_bad_request_is_told_its_fault(server):
    Path("own.png").write_bytes(png())
    bodies = [(json.dumps({"model": "labels", "messages": user(FREE)} | bad), words) for bad, words in BAD]
    own_address = json.dumps(with_url(f"{server.http.base_url}/health") | {"model": "labels"})
    bodies += [(own_address, "fetches no address"), ("{", "not valid JSON"), ("[" * 10**5, "too deeply")]
    for body, words in bodies:
        reply = server.http.post("/v1/chat/completions", content=body)
        error = reply.json()["error"]
        assert (reply.status_code, error["type"]) == (400, "invalid_request_error"), error
        assert words in error["message"]
    for reply, words in (
        (server.http.post("/predict", json={}), "no multipart form"),
        (server.http.post("/predict", files={"image": (None, "own.png")}), "'image' is text"),
        (server.http.post("/predict", files={"photo": ("a.png", png())}), "'photo' is a file"),
        (server.predict(b"", model="labels"), "is empty"),
        (server.predict(png(), model="labels", promt="Why?"), "Did you mean 'prompt'"),
        (server.http.get("/predict"), "There are POST"),
    ):
        assert reply.is_client_error and words in reply.json()["error"]["message"]


def test_other_sites_and_strangers_are_kept_out(server):
    def status(client, path="/v1/models", **headers):
        return client.http.get(path, headers=headers).status_code

    assert status(server, host="localhost:1") == status(server, origin=str(server.http.base_url)) == 200
    for headers in ({"host": "site.invalid"}, {"origin": "http://site.invalid"}, {"origin": "null"}):
        assert status(server, **headers) == 403
    with listening_for(server.service, Access(api_key="secret")) as keyed:
        assert status(keyed, authorization="Bearer secret") == status(keyed, "/health") == 200
        assert status(keyed) == 401
        with pytest.raises(openai.AuthenticationError):
            keyed.ask(FREE)


def test_a_large_request_is_refused_whether_or_not_it_declares_its_length(server):
    form = {"content-type": "multipart/form-data; boundary=b"}
    start = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    with listening_for(server.service, most_bytes=10_000) as small:
        for path in ("/v1/chat/completions", "/predict"):
            for content in (start + b" " * 20_000, iter([start, *[b" " * 4000] * 5])):
                reply = small.http.post(path, content=content, headers=form)
                assert (reply.status_code, reply.json()["error"]["code"]) == (413, "request_too_large")
        assert small.predict(png(), model="labels").is_success


def test_an_upload_never_reaches_the_disk(server, monkeypatch):
    def files():
        cache = server.service.models["labels"].session.options.cache_path
        return {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}

    monkeypatch.delattr(tempfile, "TemporaryFile")
    before, photo = files(), png(size=(800, 700))
    assert len(photo) > 2**20
    assert server.predict(photo, model="labels").json()["answer"] == server.text(photo)
    assert files() == before

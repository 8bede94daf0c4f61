"""Requests that overlap: they share steps, take turns, and do each other no harm."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection

import mlx.core as mx
import openai
import pytest

from mlx_stable.adapters import files
from mlx_stable.data.example import ImageSource
from mlx_stable.serve import batcher, served
from mlx_stable.serve.job import Job
from mlx_stable.session import generation, key_value_cache
from mlx_stable.session import session as session_module
from tests import surgery
from tests.helpers import assert_close, exhaustive, force_plan
from tests.serve.clients import listening_for, png, running, user, wait_until
from tests.serve.test_api import FORMAT, FREE
from tests.session.test_generation import prompts_for
from tests.session.test_session import MLP
from tests.tiny.families import FAMILIES, OUTSIDERS

LONG = {"model": "fields", "temperature": 2, "seed": 3}
"""The adapter for fields has hardly learned to stop."""


@pytest.fixture
def steps(monkeypatch):
    """The number of rows in each step."""
    sizes, start = [], generation._Picker.pick
    monkeypatch.setattr(
        generation._Picker, "pick", lambda *given: sizes.append(len(given[2])) or start(*given)
    )
    return sizes


@pytest.fixture
def held(monkeypatch):
    """The loop waits at each token of an answer until this is set."""
    gate, watch = threading.Event(), Job.watch
    monkeypatch.setattr(Job, "watch", lambda *given: gate.wait(60) and watch(*given))
    yield gate
    gate.set()


_QUICK = ("idefics3", "qwen3_5")


@pytest.mark.parametrize(
    "name", [n if n in _QUICK else exhaustive(n) for n in [*FAMILIES, *list(OUTSIDERS)[:1]]]
)
def test_prompts_that_arrive_late_get_the_answers_that_they_would_alone(models, name, monkeypatch, steps):
    monkeypatch.setattr(key_value_cache, "_GROWTH", 2)
    model, prompts = prompts_for(models(name), (12, 3, 9, 2, 6))
    alone = {one.number: next(generation.generate(model, [one], (), 1)) for one in prompts}
    arriving = [prompts[0], None, None, prompts[1], None, *prompts[2:4], None, None, prompts[4]]
    found = {done.number: done for done in generation.generate(model, arriving, (), 3, slots_at_first=1)}
    assert max(steps) == 3 and found.keys() == alone.keys()
    for number, done in found.items():
        assert done.token_ids == alone[number].token_ids
        assert_close(done.log_probs, alone[number].log_probs)


def test_each_row_of_a_batch_keeps_its_own_settings(server, steps):
    stop = server.text(FREE, **LONG)[8:11]
    ask = partial(server.text, model="fields")
    calls = [
        partial(ask, png(1)),
        partial(ask, FREE, max_tokens=3),
        partial(ask, FREE, **LONG, stop=stop),
        partial(ask, FREE, png(2), temperature=1, top_p=0.8, seed=1, logprobs=True, top_logprobs=2),
        partial(ask, FREE, response_format=FORMAT),
        lambda: server.predict(png(3), model="fields").json()["answer"],
    ] * 2
    alone = [call() for call in calls[:6]] * 2
    assert max(steps) == 1
    assert [future.result() for future in server.together(calls)] == alone
    assert max(steps) == 8


def test_a_newcomer_joins_its_adapters_turn_unless_another_adapter_waits(server, held, monkeypatch):
    order, pose = [], batcher.Batcher._pose

    def noting(self, job, *rest):
        order.append((job.checked.limit, self.load["answering"]))
        return pose(self, job, *rest)

    monkeypatch.setattr(batcher.Batcher, "_pose", noting)
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(server.text, FREE, **LONG, max_tokens=12)]
        server.wait_for(answering=1)
        for waiting, (model, limit) in enumerate([("fields", 2), ("labels", 3), ("fields", 4)], 1):
            futures.append(pool.submit(server.text, FREE, model=model, max_tokens=limit))
            wait_until(lambda: len(order) + server.service.batcher.load["waiting"] == 1 + waiting)  # noqa: B023
        held.set()
    assert all(future.result() is not None for future in futures)
    assert order == [(12, 1), (2, 2), (3, 1), (4, 1)]


def test_switching_adapters_reads_no_file_and_compiles_no_grammar(server, monkeypatch):
    calls = [partial(server.text, png(), model=name) for name in ("labels", "fields")]
    calls += [partial(server.text, FREE, model=name, response_format=FORMAT) for name in ("labels", "fields")]
    before = [call() for call in calls]
    for module, name in ((files, "_load_tensors"), (mx, "load"), (served, "Constraint")):
        monkeypatch.delattr(module, name)
    assert [future.result() for future in server.together(calls)] == before


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_frees_its_slot_and_its_place(server, held, steps, streams):
    body = json.dumps({"messages": user(FREE), "stream": streams} | LONG)

    def connect():
        connection = HTTPConnection("127.0.0.1", server.http.base_url.port)
        connection.request("POST", "/v1/chat/completions", body)
        return connection

    answered = connect()
    wait_until(lambda: steps)
    (job,) = server.service.batcher._running.values()
    with server.paused():
        waiting = connect()
        wait_until(lambda: sum(server.service.batcher.load.values()) == 2)
        waiting.close()
        answered.close()
        wait_until(lambda: job.is_abandoned and not server.service.batcher.load["waiting"])
        held.set()
    server.wait_for(answering=0)
    assert len(steps) < 8


def test_a_full_queue_turns_requests_away_and_then_takes_them_again(server):
    with listening_for(server.service, most_requests=2) as small:
        with ThreadPoolExecutor(2) as pool, small.paused():
            futures = [pool.submit(small.text, png()) for _ in range(2)]
            small.wait_for(waiting=2)
            with pytest.raises(openai.RateLimitError):
                small.text(png())
            assert small.http.get("/health").json()["waiting"] == 2
        assert {future.result() for future in futures} == {small.text(png())}


def test_a_request_that_breaks_the_loop_fails_alone(server, monkeypatch):
    expected, watch = server.text(FREE, **LONG), Job.watch

    def breaking(job, row):
        if job.checked.limit == 7 and len(row.token_ids) == 4:
            raise RuntimeError("[malloc] Unable to allocate")
        watch(job, row)

    def streamed():
        return "".join(one.choices[0].delta.content or "" for one in server.ask(FREE, **LONG, stream=True))

    monkeypatch.setattr(Job, "watch", breaking)
    good, bad = server.together([streamed, partial(server.text, FREE, **LONG, max_tokens=7)])
    assert good.result() == expected
    assert bad.exception().status_code == 503 and "out of memory" in bad.exception().message


def test_memory_bounds_the_batch_and_the_largest_request(server, steps, monkeypatch):
    capacity = server.service.batcher._capacity
    usual = server.service.models["fields"].check(served.Question([served.Message("user", [FREE])]))
    monkeypatch.setattr(capacity, "_room", capacity._peak(usual, [usual]))
    calls = [partial(server.text, FREE, **LONG)] * 4
    calls.insert(1, partial(server.text, "word " * 200, png(size=(900, 900)), **LONG))
    first, large, *rest = server.together(calls)
    assert large.exception().code == "context_length_exceeded" and "of memory" in large.exception().message
    assert {future.result() for future in rest} == {first.result()} and max(steps) == 2


def test_an_overflow_is_mended_and_what_cannot_be_is_refused_alone(smol, tmp_path, monkeypatch):
    factors = {f"{MLP}.gate_proj.weight": 300, f"{MLP}.up_proj.weight": 300, f"{MLP}.down_proj.weight": 1e-4}
    path = surgery.scaled(smol.path, tmp_path / "wide", factors)
    checks, check, pose = [], session_module.promote_inexact_blocks, batcher.Batcher._pose

    def spoiling(self, job, *rest):
        prompt = pose(self, job, *rest)
        if job.checked.limit != 5:
            return prompt
        features = [one * float("nan") for one in prompt.sequence.features]
        return replace(prompt, sequence=replace(prompt.sequence, features=features))

    monkeypatch.setattr(  # The first check misses the block.
        session_module,
        "promote_inexact_blocks",
        lambda *given: checks.append(1) or (checks[1:] and check(*given)),
    )
    monkeypatch.setattr(batcher.Batcher, "_pose", spoiling)
    with running([], model_path=path, dtype="float16", no_image_splitting=True) as server:
        ask = partial(server.text, FREE, model="wide")
        mended = ask(png(), max_tokens=4)
        assert len(checks) == 2 and mended == ask(png(), max_tokens=4)
        bad, good = server.together([partial(ask, png(1), max_tokens=5), partial(ask, png(), max_tokens=4)])
        assert (bad.exception().status_code, good.result()) == (422, mended)


@pytest.mark.exact_memory
def test_a_measured_plan_with_the_decoder_on_disk_gives_the_same_answers(server, adapters, monkeypatch):
    def answers(one):
        return [one.text(png(), model=name, max_tokens=5) for name in ("fields", "labels", "fields")]

    force_plan(monkeypatch, backward="layer_by_layer", keeps_tower=False, on_disk=True)
    with running(adapters) as tight:
        assert answers(tight) == answers(server)


def test_a_fallback_model_is_served_too(models):
    path = models(next(name for name, one in OUTSIDERS.items() if one.image_processor)).path
    with running([], model_path=path, max_new_tokens=3) as server:
        calls = [partial(server.text, FREE, png(seed), model=path.name) for seed in range(2)]
        assert [future.result() for future in server.together(calls)] == [call() for call in calls]


def test_nothing_of_a_request_outlives_it(server):
    def kept():
        gc.collect()
        return sum(type(one) in (Job, served.Checked, ImageSource) for one in gc.get_objects())

    before = kept()
    for seed in range(3):
        server.text(FREE, png(seed), max_tokens=2)
        server.predict(png(seed), model="labels")
        server.predict(png(seed)[:200], model="labels")
    wait_until(lambda: kept() <= before)

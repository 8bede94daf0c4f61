import threading
from types import SimpleNamespace

import pytest

from mlx_stable.core import events
from mlx_stable.terminal import display


def test_a_long_phase_prints_a_plain_line_with_the_time_left(monkeypatch):
    lines, printed = [], threading.Event()
    monkeypatch.setattr(display, "FIRST_LINE_SECONDS", 0.2)
    monkeypatch.setattr(display.stderr, "print", lambda line: lines.append(line) or printed.set())
    with events.phase("Outer"), events.phase("Validating", 8) as bar:
        bar.advance(2)
        assert printed.wait(30)
    (line,) = lines
    assert (line.startswith("Validating 2/8"), line.endswith("s left")) == (True, True)


def test_a_short_phase_prints_nothing(capsys):
    assert list(events.track(range(3), "Counting")) == [0, 1, 2]
    assert capsys.readouterr().err == ""


def test_a_count_is_printed_once_and_the_last_has_no_time_left(capsys):
    with events.phase("step", 2) as bar:
        for _ in range(2):
            bar.status = "loss 1.5"
            bar.advance()
            events.emit(bar)
            events.emit(bar)
    assert capsys.readouterr().err.splitlines() == ["step 1/2  loss 1.5  1 s left", "step 2/2  loss 1.5"]


@pytest.mark.parametrize(("done", "left"), [(2, "46 s"), (10, "20 s")])
def test_filling_a_cache_counts_only_until_it_is_full(capsys, monkeypatch, done, left):
    now = 0.0
    monkeypatch.setattr(events, "time", SimpleNamespace(monotonic=lambda: now))
    with events.phase("step", 30) as bar:
        bar.started_at, bar.one_off_until = now, 5
        for step in range(done):
            now += 1 + (encoding := 6 if step < 5 else 0)
            bar.one_off_seconds += encoding
            bar.advance()
        events.emit(bar)
    assert capsys.readouterr().err.splitlines()[-1] == f"step {done}/30  {left} left"


def test_the_library_prints_nothing_unless_a_listener_does(train, capsys):
    heard = []
    with events.listening(heard.append, alone=True):
        train(steps=2, validation_fraction=0.25)
    assert tuple(capsys.readouterr()) == ("", "")
    assert {type(event) for event in heard} == {events.Message, events.LogLine, events.Phase}

import threading

import pytest

from mlx_stable import console, progress


def test_a_long_phase_prints_a_plain_line_with_the_time_left(monkeypatch):
    lines, printed = [], threading.Event()
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0.2)
    monkeypatch.setattr(console, "note", lambda line: lines.append(line) or printed.set())
    with progress.phase("Outer"), progress.phase("Validating", 8) as bar:
        bar.advance(2)
        assert printed.wait(30)
    (line,) = lines
    assert (line.startswith("Validating 2/8"), line.endswith("s left")) == (True, True)


def test_a_short_phase_prints_nothing(capsys):
    assert list(progress.track(range(3), "Counting")) == [0, 1, 2]
    assert capsys.readouterr().err == ""


def test_a_count_is_printed_once_and_the_last_has_no_time_left(capsys):
    with progress.phase("step", 2) as bar:
        for _ in range(2):
            bar.advance(status="loss 1.5")
            bar.print_line()
            bar.print_line()
    assert capsys.readouterr().err.splitlines() == ["step 1/2  loss 1.5  1 s left", "step 2/2  loss 1.5"]


@pytest.mark.parametrize(("done", "left"), [(2, "46 s"), (10, "20 s")])
def test_filling_a_cache_counts_only_until_it_is_full(capsys, monkeypatch, done, left):
    now = 0.0
    monkeypatch.setattr(progress._bars, "get_time", lambda: now)
    with progress.phase("step", 30) as bar:
        for step in range(done):
            now += 1 + (encoding := 6 if step < 5 else 0)
            bar.spent_once(encoding, first_pass=5)
            bar.advance()
        bar.print_line()
    assert capsys.readouterr().err.splitlines()[-1] == f"step {done}/30  {left} left"

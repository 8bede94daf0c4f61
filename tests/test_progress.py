import threading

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

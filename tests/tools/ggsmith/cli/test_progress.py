"""The progress of long work, as a log shows it."""

from ggsmith._cli import progress
from ggsmith._serve.localai.quantizing import PROGRESS_LINE


def test_the_time_left_goes_by_the_pace_of_this_stage_in_this_run(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    with progress.progress_display() as report:
        for stage, done, seconds in (("a", 1, 5), ("b", 4, 500), ("b", 6, 600), ("b", 10, 9), ("b", 0, 9), ("b", 5, 7)):
            now += seconds
            report(stage, done, 10)
    lines = ["a: 10%", "b: 40%", "b: 60%, 0:20:00 left", "b: 100%", "b: 0%", "b: 50%, 0:00:07 left"]
    assert capsys.readouterr().err.splitlines() == lines
    assert [PROGRESS_LINE.fullmatch(line)[1] for line in lines] == ["10", "40", "60", "100", "0", "50"]  # for LocalAI

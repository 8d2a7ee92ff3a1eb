from kvpack.cli import terminal


def test_in_a_pipe_a_long_stage_tells_how_far_it_is_each_half_minute(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "monotonic", lambda: 20 * done)
    with terminal.progress_bars() as progress:
        for done in range(7):
            progress("Building", done, 6)
    assert capsys.readouterr().err.splitlines() == ["Building...", "Building... 33%", "Building... 66%"]

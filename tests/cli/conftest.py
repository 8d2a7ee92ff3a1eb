import sys
from typing import NamedTuple

import pytest

from kvpack.cli import main
from tests.tiny import TEXT


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(monkeypatch, capsys, tmp_path, model_folder):
    """Runs the command line in a folder that holds doc.txt, with the tiny model as the default."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVPACK_MODEL", str(model_folder))
    (tmp_path / "doc.txt").write_text(TEXT)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvpack", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return Result(stopped.value.code or 0, *capsys.readouterr())

    return run

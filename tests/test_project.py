"""The layout and the docs stay true."""

import re
from pathlib import Path

import pytest
import typer

import kvpack
from kvpack.cli import app

ROOT = Path(__file__).parents[1]
PACKAGES = ["matching", "format", "runtime", "building", "library", "api", "serving", "export", "cli"]


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_run_one_way(package):
    source = "\n".join(path.read_text() for path in (ROOT / "kvpack" / package).glob("*.py"))
    allowed = {"errors", "extras", "progress", *PACKAGES[: PACKAGES.index(package) + 1]}
    assert set(re.findall(r"(?m)^ *(?:from|import) kvpack\.(\w+)", source)) <= allowed
    assert package == "cli" or not re.search(r"(?:from|import) (?:typer|rich)\b", source)


def test_every_option_is_in_the_command_line_reference():
    page = (ROOT / "docs" / "cli.md").read_text()
    commands = typer.main.get_command(app).commands.values()
    options = {name for command in commands for option in command.params for name in option.opts if name[0] == "-"}
    assert options == set(re.findall(r"`(--?[a-z-]+)`", page))


def test_every_public_name_exists_and_is_in_the_python_reference():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in kvpack.__all__ if not (getattr(kvpack, name) and re.search(rf"`{name}\b", page))] == []

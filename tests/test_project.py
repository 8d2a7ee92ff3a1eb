"""The layout and the docs stay true."""

import re
import shlex
import shutil
import sys
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import typer

import kvpack
from kvpack.cli.verbs import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "samples" / "README.md"]
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()
PACKAGES = re.findall(r"`(\w+)/`", ARCHITECTURE)
VERBS = list(typer.main.get_command(app).commands)


def test_the_architecture_lists_every_package():
    assert sorted(PACKAGES) == sorted(path.parent.name for path in ROOT.glob("kvpack/*/__init__.py"))


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_run_one_way(package):
    source = "\n".join(path.read_text() for path in (ROOT / "kvpack" / package).rglob("*.py"))
    allowed = {"checks", "errors", "extras", "machine", "progress", *PACKAGES[: PACKAGES.index(package) + 1]}
    assert set(re.findall(r"(?m)^ *(?:from|import) kvpack\.(\w+)", source)) <= allowed
    assert package == "cli" or not re.search(
        r"(?:from|import) (?:typer|rich)\b|(?m:^ *(?:import|from) kvpack\s)", source
    )


def test_no_imports_run_in_a_circle_not_even_late_ones():
    imports = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): re.findall(r"from (kvpack\.[\w.]+) ", path.read_text())
        for path in (ROOT / "kvpack").rglob("*.py")
    }
    assert "kvpack.ask.session" in TopologicalSorter(imports).static_order()


@pytest.mark.parametrize("walk", ["From a document to a pack", "From a question to an answer"])
def test_a_call_trace_agrees_with_the_architecture(walk, tmp_path, model_folder):
    section = ARCHITECTURE.partition(f"## {walk}")[2].partition("##")[0]
    steps, called = re.findall(r"\| `(\S+\.py)` \| `(\S+)` \|", section), {}
    (tmp_path / "doc.txt").write_text("The ferry leaves at noon. Its captain is Idra Vell.")
    work = partial(kvpack.build_file, tmp_path / "doc.txt", model=str(model_folder))
    if "question" in walk:
        work()
        work = partial(kvpack.Session(kvpack.Library(tmp_path)).ask, "Who is the captain?", max_new_tokens=2)
        work()  # The first question also runs a check of the model.

    def note(frame, event, _):
        called.setdefault((frame.f_code.co_filename.rpartition("/kvpack/")[2], frame.f_code.co_qualname))

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    assert [each for each in called if each in steps] == steps and 0 < len(steps) <= 8


@pytest.mark.parametrize("verb", VERBS)
def test_the_command_line_reference_has_the_options_of_help(verb, run, monkeypatch):
    def listed(text):
        return set(re.findall(r"`(--?[a-z-]+)`", " ".join(re.findall(r"(?m)^\| (`-.*?) \|", text))))

    monkeypatch.setenv("COLUMNS", "80")
    shared, *sections = (ROOT / "docs" / "cli.md").read_text().split("\n## ")
    (own,) = (listed(section) for section in sections if section.startswith(f"{verb}\n"))
    text = run(verb, "--help").out
    shown = {
        name for line in re.findall(r"(?m)^  (-.*?)(?:  |$)", text) for name in re.findall(r"--?[a-z][a-z-]*", line)
    }
    assert own <= shown <= own | listed(shared) | {"--help"}
    assert max(map(len, text.splitlines())) <= 80 and f"kvpack {verb} " in text.partition("\n")[2]


def test_every_public_name_exists_and_is_in_the_python_reference():
    page = (ROOT / "docs" / "python.md").read_text()
    classes = (kvpack.Session, kvpack.Pack, kvpack.Library, kvpack.Part, kvpack.Chat, kvpack.LlamaState)
    names = [name for name in kvpack.__all__ if getattr(kvpack, name)]
    names += [name for each in classes for name in dir(each) if name[0] != "_"]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_examples_run(page, run, monkeypatch, tmp_path):
    """On the tiny model, and with the start of each sample. The server has tests of its own."""
    shutil.copytree(ROOT / "samples", "samples", ignore=shutil.ignore_patterns("*.safetensors"))
    for path in Path("samples").glob("*.txt"):
        path.write_text(path.read_text()[:150] + " The notice period is short.")
    monkeypatch.setattr(kvpack, "serve", lambda packs, **options: next(Path(packs).iterdir()), raising=False)
    monkeypatch.setattr("sys.stdin", open(tmp_path / "doc.txt"))  # noqa: PTH123, SIM115
    count = 0
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / page).read_text()):
        if language == "python":
            exec(block, {})
        for line in re.findall(r"(?m)^(?:\$ )?kvpack (.*)", block):
            result, count = run(*shlex.split(line, comments=True)), count + 1
            assert result.status == 0, (line, result.err)
            assert not re.search(r"(?m)\x1b| $", result.out) or line.startswith(("ask", "chat", "extract", "eval"))
    assert count > 4

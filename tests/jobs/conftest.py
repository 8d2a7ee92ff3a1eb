from pathlib import Path

import pytest

import kvpack
from kvpack.jobs import worker


@pytest.fixture
def fits(monkeypatch):
    """The name of each document that has been fitted."""
    names, build = [], worker.build_document
    monkeypatch.setattr(worker, "build_document", lambda *a, **k: names.append(a[1].name) or build(*a, **k))
    return names


@pytest.fixture
def update(run):
    """Builds a folder in the test's own working folder, and gives each name's status."""

    def update(*arguments, **options):
        results = kvpack.build_folder(*arguments, effort="fast", **options)
        return {result.name: result.status for result in results if result.status != "ignored"}

    return update


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def texts_in(folder):
    return {
        path.relative_to(folder).as_posix().removesuffix(".safetensors"): kvpack.read_document(path).text
        for path in kvpack.find_packs(folder)
    }

from pathlib import Path

import pytest

import kvpack
from kvpack.sync import worker


@pytest.fixture
def fits(monkeypatch):
    """The name of each document that has been fitted."""
    names, build = [], worker.fit_document
    monkeypatch.setattr(worker, "fit_document", lambda *a, **k: names.append(a[1].name) or build(*a, **k))
    return names


@pytest.fixture
def loaded(run, model, tokenizer, monkeypatch):
    """Builds and appends take the model that is in memory, which is quicker."""
    monkeypatch.setattr(worker, "load_tokenizer", lambda *_: (model.config, tokenizer))
    monkeypatch.setattr(worker, "load_weights", lambda *_, **__: model)
    monkeypatch.setattr(kvpack.Pack, "load_model", lambda *_, **__: (model, tokenizer))
    return model, tokenizer


@pytest.fixture
def build(loaded):
    """As update, but it fits nothing, and gives the ignored files too."""

    def build(source="docs", output="packs", **options):
        results = kvpack.build_folder(source, output, ratio=1, effort="fast", **options)
        return {result.name: result.status for result in results}

    return build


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


def append(pack, text):
    Path("more").write_text(text)
    kvpack.append_file(pack, "more")


def found(query, library="packs"):
    """The passages that a search finds."""
    library = kvpack.Library(library) if isinstance(library, str) else library
    return sorted(passage.text for source in library.search(query, top_k=50) for passage in source.passages)


def texts_in(folder):
    return {
        path.relative_to(folder).as_posix().removesuffix(".safetensors"): kvpack.read_document(path).text
        for path in kvpack.find_packs(folder)
    }

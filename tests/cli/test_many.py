import json
from pathlib import Path

import pytest

from tests.documents.test_reading import pdf_of
from tests.tiny import TEXT


@pytest.fixture
def docs(run):
    Path("docs").mkdir()
    Path("docs/[b]ferry.txt").write_text(TEXT)
    Path("docs/bakery.pdf").write_bytes(pdf_of(["Rye bread at dawn."], ["#Oven", "It was built in 1911."]))
    Path("docs/photo.png").touch()


def test_a_folder_from_forecast_to_answer(run, docs):
    forecast = run("build", "docs", "-o", "packs", "--dry-run")
    assert all(words in forecast.out for words in ("2 to build", "tokens in 2 parts", "Disk", "roughly", "(.png)"))
    Path("docs/scan.pdf").write_bytes(pdf_of(None))
    built = run("build", "docs", "-o", "packs", "--effort", "fast")
    assert built.status == 1 and "2 built, 1 failed" in built.out and "scanned" in built.err
    assert "bakery.pdf" in run("inspect", ".").out

    cited = "bakery.pdf, pages 1-2 (best match: page 2, Oven)"
    assert cited in run("search", "packs", "oven").out
    assert json.loads(run("search", "packs", "captain", "--json").out)[0]["name"] == "[b]ferry.txt"
    asked = run("ask", "packs", "When was the oven built?", "--quote", "--max-new-tokens", 2)
    assert asked.status == 0 and all(words in asked.err for words in ("read 1 of 2 parts", cited, "> Oven It was"))
    both = run("ask", *Path("packs").glob("*.safetensors"), "Oven?", "--json", "--exact", "--max-new-tokens", 2)
    assert [source["pages"] for source in json.loads(both.out)["sources"]] == [[1, 2], []]
    assert "read 2 of 2 parts" in run("ask", "packs", "Summarise.", "--all", "--max-new-tokens", 2).err
    for verb in ("search", "ask"):
        nothing = run(verb, "packs", "Any zeppelin?")
        assert (nothing.status, nothing.out) == (1, "") and "Nothing matched" in nothing.err


def test_extract_prints_what_the_model_reads(run, docs):
    assert run("extract", "docs/bakery.pdf").out == "Rye bread at dawn.\n\nOven\nIt was built in 1911.\n\n"
    assert json.loads(run("extract", "docs/bakery.pdf", "--json").out)["pages"] == [0, 20]

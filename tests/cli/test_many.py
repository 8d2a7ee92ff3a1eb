import json
import re
from pathlib import Path

import pytest

import kvpack
from kvpack.extras import has_extra
from tests.readers.files import pdf_of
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
    cause = "scan.pdf has no text" if has_extra("ocr") else "scan.pdf has next to no text that can be copied"
    assert built.status == 1 and "2 built, 1 failed" in built.out and cause in built.err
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


def test_where_citations_and_accuracy_beside_rag(run, docs, monkeypatch):
    Path("docs/oven.md").write_text("---\nteam: bakers\n---\nThe new oven burns gas.")
    run("build", "docs", "-o", "packs", "--effort", "fast")
    monkeypatch.setattr("kvpack.ask.answering.text_of", lambda *_: "In 1911.")
    asked = run("ask", "packs", "When was the oven built?", "--where", "path=*.pdf", "--max-new-tokens", 1)
    assert '[1] bakery.pdf, page 2, Oven: "It was built in 1911."' in asked.err and "oven.md" not in asked.err
    (found,) = json.loads(run("search", "packs", "oven", "--where", "team=bakers", "--json").out)
    assert found["name"] == "oven.md"
    for mistake in (["--where", "team"], ["--where", "tema=bakers"], ["--retriever", "bm25"]):
        assert run("ask", "packs", "Oven?", *mistake).status == 2

    assert "gold answer" in run("eval", "packs").err
    questions = [{"question": question, "answers": ["1911"]} for question in ("When was it built?", "Any zeppelin?")]
    Path("q.jsonl").write_text("\n".join(map(json.dumps, questions)))

    def compare_once(*arguments, **options):
        """The exam is slow, so both forms of its report share one run."""
        ways[:] = ways or compare(*arguments, **options)
        return ways

    compare, ways = kvpack.compare_with_rag, []
    monkeypatch.setattr(kvpack, "compare_with_rag", compare_once)
    packs, *rag = json.loads(run("eval", "packs", "--questions", "q.jsonl", "--json").out)
    assert (packs["right"], packs["declined"], packs["are_right"]) == (0.5, 0.5, [True, False])
    assert [each["passages"] for each in rag] == [1, 3, 5, 0]
    assert re.search(r"Right +50.0%( +0.0%){3} +50.0%\n", run("eval", "packs", "--questions", "q.jsonl").out)


def test_extract_prints_what_the_model_reads(run, docs):
    assert run("extract", "docs/bakery.pdf").out == "Rye bread at dawn.\n\nOven\nIt was built in 1911.\n\n"
    assert json.loads(run("extract", "docs/bakery.pdf", "--json").out)["pages"] == [0, 20]

"""Each benchmark runs to its end on a tiny model. They reach into the source, so a change there can break them."""

import importlib
import json
import re
import sys
from pathlib import Path

import pytest

import kvpack
from tests.engines.llama_server import llama_server, needs_engine, write_gguf
from tests.readers.files import drawn_pdf, text_at
from tests.tiny import QUESTIONS, TEXT, tiny_model

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "benchmarks"
RUNS = {
    "answers --packs packs --passages 1 --unfocused": "The packs, without focus",
    "answers --packs packs --passages 2 --own --lines 1 --rouge": "The whole text",
    "answers --packs packs --passages 2 --pairs pairs.jsonl": "RAG, 2 passages",
    "answers --packs packs --passages 1 --text": "RAG, 1 passage",
    "append --lines 1 --pieces 2 --time": "estimated",
    "build_cost --lines 1 --methods fast paper": "Peak memory",
    "build_cost --lines 1 2 --methods fast --folder": "2 documents",
    "chat --lines 1 --tokens 1200 --max-live-tokens 900": "'facts': 12",
    "editing --lines 1 --effort fast": "A paragraph before number 2",
    "fidelity --lines 1 --ratios 0.5 --methods fast paper h2o --uncalibrated --questions 2 --accuracy --focus": "H2O",
    "fidelity --lines 1 --ratios 0.5 --methods fast --questions 2 --shrink": "shrunk",
    "fidelity --lines 1 --ratios 0.5 --methods fast --portable --evict --dtype bfloat16 --widen": "Eviction",
    "identity --lines 1": "KL",
    "library --packs packs": "The three texts prefilled",
    "models --lines 1 --ratios 0.5 --passages 1": "RAG, 1",
    "quality --lines 1 --effort fast --passages 1": "RAG with 1",
    "reading list.html pages.pdf --scale 0.001": "characters",
    "scale --tokens 100 --effort fast": "Peak memory",
    "search --asked-in asked.jsonl --pairs pairs.jsonl --outside --follow-ups": "new subject",
    "search --parts 5 --focus": "9 questions, routed and focused",
    "serving --lines 1 2 --packs packs --requests 4 --mixed 20": "4 of 4 answers are the same",
    "serving --lines 1 --packs packs --turns 2": "beside five refused",
    "sources --packs 5": "Without inotify",
    "speed --rounds 1": "Pack at 0.05",
    "stories --lines 1 --window 640 --questions 0 --effort fast": "Cut, no focus",
    "tasks --lines 1": '"questions"',
    "thinking --lines 1 --tokens 8": "1 to 2",
}


@pytest.fixture
def model(tokenizer):
    """It writes only ASCII, since llama-server refuses an answer that is not UTF-8."""
    model = tiny_model(max_position_embeddings=2048, head_dim=32)
    model.lm_head.weight.data[[not tokenizer.decode(token).isascii() for token in range(len(tokenizer))]] = 0
    return model


@pytest.fixture
def run_benchmark(monkeypatch, capsys, tmp_path, model, tokenizer):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    questions = [
        {"question": question, "answers": ["Idra Vell"], "choices": ["Osk", "Idra Vell"]} for question in QUESTIONS
    ]
    documents = [{"id": name, "text": f"{name} has a ferry. {TEXT}", "questions": questions} for name in "ABC"]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, documents)))
    Path("pairs.jsonl").write_text(json.dumps({"ids": ["A", "B"], "questions": questions[::2]}))
    Path("asked.jsonl").write_text(json.dumps({"id": "A", "language": "de", "question": "Wer ist Idra?"}))

    def run(name, *options, data=("data.jsonl",)):
        data = [] if name == "reading" else [*data, "-m", str(tmp_path / "model")]
        monkeypatch.setattr(sys, "argv", [name, *data, *options])
        importlib.import_module(name).main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(("command", "expected"), RUNS.items())
def test_a_benchmark_runs(run_benchmark, command, expected):
    assert expected in run_benchmark(*command.split())


QUICK = ("--packs", "packs", "--passages", "--no-timing", "--max-new-tokens", "2")


def test_a_table_row_is_whole_only_with_all_its_cells(monkeypatch, capsys, tmp_path):
    def cell(row, column, text):
        return f'<cell start-row="{row}" start-col="{column}"><content>{text}</content></cell>'

    rows = [["Pier", "Fare"], ["East", "4.50"], ["West", "7"]]
    page = "".join(text_at(50 + 100 * x, 700 - 14 * y, own) for y, row in enumerate(rows) for x, own in enumerate(row))
    (tmp_path / "a.pdf").write_bytes(drawn_pdf(page))
    rows[1][1] = "450"
    cells = "".join(cell(y, x, own) for y, row in enumerate(rows) for x, own in enumerate(row))
    (tmp_path / "a-str.xml").write_text(f"<document><region>{cells}</region></document>")
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", ["tables", str(tmp_path)])
    importlib.import_module("tables").main()
    assert "all: 50.0% of 2" in capsys.readouterr().out


def test_the_soak_runs(run_benchmark):
    options = ["--folder", "soak", "--documents", "3", "--minutes", "0.03"]
    out = run_benchmark("folder", *options, data=("soak", "data.jsonl"))
    assert "of the disk" in out and "WITHDRAWN" not in out and "status 5" not in out


def test_the_exam_fits_only_the_packs_that_are_read_and_keeps_them(run_benchmark):
    texts = {"oven": "The oven was built in 1911.", "ferry": "The ferry leaves at noon.", "mill": "Osk has a mill."}
    asked = {name: [{"question": f"Which {name}?", "answers": ["1911"], "needs": [name]}] for name in texts}
    documents = [{"id": name, "text": text, "questions": asked[name]} for name, text in texts.items()]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, documents)))

    def fitted(*options):
        assert "needed for 100.0%" in run_benchmark("answers", *QUICK, *options)
        found = [kvpack.Library("packs").search(name)[0] for name in texts]
        return {each.name: each.path.stat().st_mtime_ns for each in found if not each.is_pending}

    first = fitted("--fit-read", "--lines", "1")
    second = fitted("--fit-read", "--lines", "1", "2")
    assert (list(first), list(second), second["oven"]) == (["oven"], ["oven", "ferry"], first["oven"])
    run_benchmark("answers", *QUICK, "--own", "--lines", "3")
    assert second.items() < fitted().items()


def test_the_exam_takes_a_folder_and_saves_every_answer(run_benchmark):
    Path("docs").mkdir()
    Path("docs/oven.md").write_text("The oven was built in 1911. It burns gas and wood.")
    earlier = [{"role": "user", "content": "When was the oven built?"}, {"role": "assistant", "content": "In 1911."}]
    questions = [
        {"question": "When was the oven built?", "answers": ["1911"], "needs": ["oven.md"]},
        {"question": "What does it burn?", "points": ["gas", "wood"], "messages": earlier},
        {"question": "Any zeppelin?", "answers": []},
    ]
    Path("q.jsonl").write_text("\n".join(map(json.dumps, questions)))
    out = run_benchmark("answers", *QUICK, "--save", "saved.jsonl", data=("docs", "q.jsonl"))
    assert all(words in out for words in ("| list | 1 |", "100.0% of 1 open", "needed for 100.0%"))
    saved = [json.loads(line) for line in Path("saved.jsonl").read_text().splitlines()]
    assert [each["way"] for each in saved] == ["The packs", "No model"] * 2 + ["The packs"]
    assert (saved[3]["text"], saved[3]["marks"]["is_right"]) == ("It burns gas and wood.", True)


def test_the_other_cells_of_a_table_are_wrong(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    table = "| | 2019 | 2018 |\n|---|---|---|\n| Rent (Note 2) | $6,106 | (5.5)% |"
    question = importlib.import_module("answers").with_other_cells(kvpack.Question("Rent?", ("6,106",)), table)
    assert (question.kind, question.wrong) == ("table", ("$6,106", "(5.5)%"))


@needs_engine
def test_the_llama_cpp_benchmark_runs(run_benchmark, model, tokenizer, tmp_path):
    weights = write_gguf(model, tokenizer, tmp_path / "model.gguf")
    with llama_server(weights, tmp_path) as server:
        options = ["--lines", "1", "--questions", "1", "--dtype", "float32", "--slots", ".", "--server", server.url]
        assert "tokens agree" in run_benchmark("llama_server", *options)
        assert "full.bin" in run_benchmark("llama_server", *options, "--time")


def test_the_engines_benchmark_runs(run_benchmark, tokenizer, tmp_path):
    pytest.importorskip("llama_cpp"), pytest.importorskip("mlx_lm")
    (model := tiny_model(head_dim=32, intermediate_size=64)).save_pretrained("model")  # Whole blocks of 32.
    weights = write_gguf(model, tokenizer, tmp_path / "model.gguf")
    engines = ["native", "native=4", "mlx", f"llama.cpp={weights}"]
    table = run_benchmark("engines", "--lines", "1", "--packs", "packs", "--questions", "1", "--engines", *engines)
    assert all(f"| {each} |" in table for each in engines)


def test_the_kernel_adds_three_operations_a_layer_to_a_token_for_any_packs_and_batch(monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("KVPACK_KERNELS", "gpu")
    monkeypatch.setattr(sys, "argv", ["operations", "--layers", "2"])
    monkeypatch.setattr("operations.TEXT", TEXT)
    importlib.import_module("operations").main()
    stock, *others = map(int, re.findall(r"(?m)^\| [^|]+ \| (\d+) \|", capsys.readouterr().out))
    assert len(others) == 5 and max(others) <= stock + 3 * 2 + 20


def test_a_comparison_gives_each_method_its_own_fidelity(run_benchmark, monkeypatch, capsys):
    run_benchmark("fidelity", "--lines", "1", "--ratios", "0.5", "1", "--methods", "fast", "h2o", "--save", "out")
    monkeypatch.setattr(sys, "argv", ["report", "out", "--compare"])
    importlib.import_module("report").main()
    header, _, *lines = (row.strip("| ").split(" | ") for row in capsys.readouterr().out.strip().splitlines())
    half, whole = (dict(zip(header, line, strict=True)) for line in lines)
    saved = map(json.loads, Path("out").read_text().splitlines())
    kl = {(row["method"], row["ratio"]): row["kl"] for row in saved}
    for method, label in (("fast", "kvpack, fast"), ("h2o", "H2O")):
        assert float(half[label]) == pytest.approx(100 * (1 - kl[method, 0.5] / kl["none", 0]), abs=0.05)
        assert float(half[label]) < 99.5 < float(whole[label])
    assert float(half["kvpack, fast"]) > float(half["H2O"])

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import kvpack
from kvpack.cli.summary import fidelity_text
from tests.tiny import QUESTIONS, TEXT, tiny_model

PACK = "doc.txt.safetensors"


def test_build_explains_itself_and_says_when_it_replaces(run):
    first, second = run("build", "doc.txt"), run("build", "doc.txt")
    for words in (f"{len(TEXT)} tokens", "keeps 20%", "full 16-bit cache", "Fidelity", "Time", f"kvpack ask {PACK}"):
        assert words in first.out
    assert "replacing" not in first.out and "replacing" in second.out
    assert "Fitting the slots" in first.err and "Downloading" not in first.err


def test_build_passes_its_options_on(run, tmp_path):
    (tmp_path / "out").mkdir()
    options = ["--ratio", "0.5", "--system", "Be brief.", "--seed", "3", "--no-text", "--dtype", "bfloat16"]
    options += ["--template-arg", "enable_thinking=False", "--template-arg", "tone=dry", "--device", "cpu"]
    Path("expected.txt").write_text("Why?\nWho?\nWhy?")
    options += ["--effort", "fast", "--keep-recent", "9", "--questions", "expected.txt", "--bits", "32"]
    report = json.loads(run("build", "doc.txt", "-o", "out", "--json", *options).out)
    arguments = {"enable_thinking": False, "tone": "dry"}
    assert report["settings"] == {
        "effort": "fast",
        "keep_recent": 9,
        "part_tokens": None,
        "questions_sha256": hashlib.sha256(b'["Who?","Why?"]').hexdigest(),
        "max_size": None,
        "min_fidelity": None,
        "ratio": 0.5,
        "bits": 32,
        "seed": 3,
        "system": "Be brief.",
        "portable": False,
        "template_args": arguments,
    }
    assert (report["path"], report["replaced"], report["model"]["dtype"]) == (f"out/{PACK}", False, "bfloat16")
    assert not report["source"]["has_text"]
    assert report["file_bytes"] == Path(report["path"]).stat().st_size


def test_low_fidelity_comes_with_a_remedy(run):
    assert "--ratio 0.1" in run("build", "doc.txt", "--ratio", "0.001").err
    assert "fidelity is low" in run("ask", PACK, "Why?", "--max-new-tokens", "1").err
    assert "Warning" not in run("build", "doc.txt", "--ratio", "1").err


def test_the_summary_gives_the_real_share_when_layers_slide(run, tokenizer):
    tiny_model("gemma3_text").save_pretrained("gemma")
    tokenizer.save_pretrained("gemma")
    kept, full = 2 * (-(-len(TEXT) // 5) + 23), 2 * (len(TEXT) + 23)
    assert f"so {kept / full:.0%} in all ({kept} of {full} slots)" in " ".join(
        run("build", "doc.txt", "-m", "gemma").out.split()
    )


def test_ask_streams_batches_and_prints_json_alike(run):
    run("build", "doc.txt")
    pack = kvpack.load(PACK)
    expected = kvpack.Session(pack, *pack.load_model()).ask_many(QUESTIONS, max_new_tokens=6)
    Path("questions.txt").write_text("\n".join(QUESTIONS))
    one = json.loads(run("ask", PACK, QUESTIONS[0], "--max-new-tokens", 6, "--json").out)
    many = json.loads(run("ask", PACK, "--questions", "questions.txt", "--max-new-tokens", 6, "--json").out)
    assert one == many[0]
    assert [(entry["question"], entry["text"]) for entry in many] == [
        (q, a.text) for q, a in zip(QUESTIONS, expected, strict=True)
    ]
    streamed = run("ask", PACK, QUESTIONS[0], "--max-new-tokens", 6)
    assert len(streamed.out) == len(expected[0].text) + 1
    assert "cut off at 6 tokens" in streamed.err


def test_many_answers_from_one_pack_have_their_citations_too(run, monkeypatch):
    run("build", "doc.txt", "--ratio", "1")
    monkeypatch.setattr("kvpack.ask.answering.text_of", lambda *_: "Idra Vell.")
    Path("questions.txt").write_text("Who is the captain?")
    assert '[1] doc.txt: "' in run("ask", PACK, "--questions", "questions.txt", "--max-new-tokens", 1).out


def test_inspect_shows_the_pack_its_heads_and_its_text(run, pack, pack_path):
    shown = run("inspect", pack_path, "--heads", "--text").out
    assert "ferry.txt" in shown and f"{pack.fidelity:.1%}" in shown and "Captain Idra Vell" in shown and "░" in shown
    (part,) = json.loads(run("inspect", pack_path, "--heads", "--text", "--json").out)["parts"]
    assert sum(map(sum, part["slots_per_head"])) == pack.header.num_slots
    assert sum(share for _, share in part["kept_by_token"]) == pytest.approx(pack.header.num_slots / 4)


def test_inspect_lists_packs_passes_over_other_files_and_reports_damage(run, pack_path):
    safetensors.torch.save_file({"weight": torch.ones(3)}, "model.safetensors")
    listing = run("inspect")
    assert listing.status == 0 and "ferry.safetensors" in listing.out and "model.safetensors" not in listing.out
    Path("cut.safetensors").write_bytes(pack_path.read_bytes()[:-1])
    listing = run("inspect", ".", "--json")
    assert [entry["path"] for entry in json.loads(listing.out)] == ["ferry.safetensors"]
    assert listing.status == 1 and "cut.safetensors is damaged" in listing.err


def test_markup_and_control_codes_stay_text(run):
    Path("[red]:smile:.txt").write_text("[bold]a[/oops] \x1b[2J :smile:")
    assert "[red]:smile:.txt" in run("build", "[red]:smile:.txt").out
    assert "[red]:smile:.txt" in run("inspect").out
    assert "[bold]a[/oops] \ufffd[2J :smile:" in run("inspect", "--text").out


def test_a_document_on_standard_input(tmp_path, model_folder):
    command = [sys.executable, "-m", "kvpack", "build", "-", "-m", model_folder, "-o", tmp_path]
    done = subprocess.run(command, input=TEXT, capture_output=True, text=True, check=True)
    assert kvpack.load(tmp_path / "stdin.safetensors").parts[0].text == TEXT
    assert all(line.endswith("...") or "fidelity is low" in line for line in done.stderr.splitlines())


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["build", "--help"],
        ["inspect"],
        ["models"],
        ["inspect", "PACK"],
        ["build", "missing"],
        ["search", "PACK", "captain"],
        ["extract", "PACK"],
    ],
)
def test_quick_commands_never_import_torch(arguments, pack_path):
    arguments = [pack_path if argument == "PACK" else argument for argument in arguments]
    command = [sys.executable, "-X", "importtime", "-m", "kvpack", *arguments]
    imported = [
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    ]
    assert "typer" in imported and not {"torch", "transformers"} & set(imported)
    assert arguments[0] in ("search", "extract") or "numpy" not in imported


def test_eval_of_a_document_shows_table_chart_and_worst_questions(run):
    Path("q.jsonl").write_text('{"question": "Who is [b]it?", "answers": ["Idra"]}\n')
    result = run("eval", "doc.txt", "--ratios", "0.1, 0.5", "--questions", "q.jsonl")
    for words in ("Has gold", "Keeps 50%", "Cut to 10%", "No document", "█", "pack that keeps 10%", "Who is [b]it?"):
        assert words in result.out
    assert max(map(len, result.out.splitlines())) <= 80


def test_eval_draws_a_plot_whose_title_is_not_read_as_maths(run):
    pytest.importorskip("matplotlib")
    Path("q.txt").write_text("Who is it?")
    Path("doc.txt").rename("$\\doc$.txt")
    run("eval", "$\\doc$.txt", "--ratios", "0.5", "--effort", "fast", "--questions", "q.txt", "--plot", "plot.svg")
    assert "keeps 50%" in Path("plot.svg").read_text()


def test_eval_of_a_pack_as_json(run):
    built = json.loads(run("build", "doc.txt", "-o", "unsuffixed", "--json").out)
    report = json.loads(run("eval", "unsuffixed", "--json").out)
    assert [score["kind"] for score in report["scores"]] == ["full", "pack", "cut", "none"]
    assert report["scores"][1]["fidelity"] == pytest.approx(built["fidelity"], abs=0.1)  # Other answers.
    run("build", "doc.txt", "--no-text")
    assert "--no-text" in run("eval", PACK).err


@pytest.mark.parametrize(
    ("size", "expected"), [("20kB", 20_000), ("20 KiB", 20_480), (".02mb", 20_000), ("20000", 20_000)]
)
def test_build_by_size(run, size, expected):
    report = json.loads(run("build", "doc.txt", "--max-size", size, "--json").out)
    assert 0.9 * expected < report["file_bytes"] <= report["settings"]["max_size"] == expected


def test_a_pack_that_lost_anything_is_not_shown_as_perfect():
    assert [fidelity_text(value) for value in (0.9997, 1 - 1e-7, 0.5, None)] == ["99.9%", "100.0%", "50.0%", "-"]

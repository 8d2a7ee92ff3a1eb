from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import GatedRepoError
from transformers import AutoModelForCausalLM

from kvpack.engines.transformers import loading
from kvpack.extras import has_extra
from tests.tiny import tiny_config, tiny_model


def needs(extra):
    return pytest.mark.skipif(not has_extra(extra), reason=f"needs the {extra} extra")


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("Loaded weights"))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("build missing.txt", 1, "No such file"),
        ("build empty.txt", 1, "is empty"),
        ("build cut.safetensors", 1, "cut short"),
        ("build ferry.safetensors --no-text", 1, "for good"),
        ("build ferry.safetensors --dry-run", 2, "is a pack"),
        ("build bare", 1, "no document"),
        ("build . -o doc.txt", 1, "Cannot write"),
        ("build missing --records", 1, "No such file"),
        ("build . --workers 2", 2, "needs --ray"),
        ("build doc.txt --prune", 2, "Leave --prune out"),
        ("build doc.txt --include *.txt", 2, "Leave them out"),
        ("build doc.txt --encoding klingon", 2, "not an encoding"),
        ("build long.txt --part-tokens 5", 2, "64 or more"),
        ("build long.txt --part-tokens 700", 2, "holds up to"),
        ("build doc.txt --ratio 20", 2, "use 0.2"),
        ("build doc.txt --ratio 5", 2, "use 0.2"),
        ("build doc.txt --ratio 20%", 2, "use 0.2"),
        ("build doc.txt --ratio 0", 2, "above 0"),
        ("build doc.txt --ratio 0.2 --max-size 1MB", 2, "one or the other"),
        ("build doc.txt --max-size lots", 2, "20MB"),
        ("build doc.txt --min-fidelity 98", 2, "use 0.98"),
        ("build doc.txt --bits 5", 2, "2, 3, 4, 8, 16 or 32"),
        ("build doc.txt --device tpu9", 2, "device must be"),
        ("build doc.txt --device cuda:99", 2, "no device"),
        ("build doc.txt --dtype int3", 2, "dtype must be"),
        ("build doc.txt --template-arg thinking", 2, "NAME=VALUE"),
        ("build doc.txt -m ./no/such/folder", 1, "no such folder"),
        ("build doc.txt -m ./no/such/folder --revision v2", 1, "at revision v2"),
        ("build doc.txt -m .", 1, "Cannot load"),
        pytest.param("build doc.txt --adapter .", 1, "Cannot load", marks=needs("lora")),
        ("build doc.txt -o nowhere/pack", 1, "Cannot write"),
        ("build doc.txt -o doc.txt/pack", 1, "Cannot write"),
        ("build doc.txt -o long.txt", 1, "--discard"),
        ("build doc.txt -o doc.txt --force", 1, "the document itself"),
        ("ask cut.safetensors Why?", 1, "cut short"),
        ("ask doc.txt Why?", 1, "not a pack"),
        ("ask missing Why?", 1, "No such file"),
        ("ask bare Why?", 1, "No packs"),
        ("ask ferry.safetensors ferry.safetensors", 2, "one question"),
        ("ask ferry.safetensors Why? --top-k 0", 2, "from 1"),
        ("ask ferry.safetensors Why? --all --top-k 2", 2, "Leave it out"),
        ("search bare Why?", 1, "No packs"),
        ("search missing Why?", 1, "No such file"),
        ("extract bare", 1, "is a folder"),
        ("ask ferry.safetensors", 2, "one question"),
        ("ask ferry.safetensors Who won", 2, "in quotes"),
        ("ask ferry.safetensors Why? --temperature -1", 2, "temperature"),
        ("eval cut.safetensors", 1, "cut short"),
        ("eval long.txt", 1, "Build its pack"),
        ("eval doc.txt --ratios 0.2,5", 2, "use 0.2"),
        ("eval doc.txt --ratios ,", 2, "at least one ratio"),
        pytest.param("eval doc.txt --plot doc.txt", 2, ".png", marks=needs("plot")),
        pytest.param("eval doc.txt --plot nowhere/plot.png", 1, "Cannot write", marks=needs("plot")),
        ("eval doc.txt --questions missing.txt", 1, "No such file"),
        ("eval ferry.safetensors --ratios 0.1", 2, "already built"),
        ("inspect cut.safetensors", 1, "cut short"),
        ("inspect empty.txt", 1, "not a pack"),
    ],
)
def test_one_clear_line_before_the_weights_are_loaded(run, no_weights, pack_path, arguments, status, words):
    Path("empty.txt").touch()
    Path("bare").mkdir()
    Path("long.txt").write_text("word " * 1000)
    Path("cut.safetensors").write_bytes(pack_path.read_bytes()[:-10])
    result = run(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)
    assert words in result.err


def test_a_gated_model(run, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("A long page") from GatedRepoError("403", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(loading.AutoConfig, "from_pretrained", refuse)
    assert "Accept its licence at https://huggingface.co/org/gated" in run("build", "doc.txt", "-m", "org/gated").err


def test_a_download_is_announced_before_it_starts(run, monkeypatch, tokenizer):
    def download(*args, **kwargs):
        raise OSError

    monkeypatch.setattr(loading.AutoConfig, "from_pretrained", lambda *_, **__: tiny_config())
    monkeypatch.setattr(loading.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", download)
    notice, _, error = run("build", "doc.txt", "-m", "org/new").err.splitlines()
    assert notice.startswith("Downloading org/new") and "Check the name" in error


def test_a_model_too_large_for_memory(run, no_weights, monkeypatch):
    monkeypatch.setattr("kvpack.engines.transformers.devices.free_bytes", lambda device: 1000)
    assert "Choose a smaller model" in run("build", "doc.txt").err


def test_asking_with_another_model_names_both(run, tokenizer, model_folder):
    run("build", "doc.txt", "--ratio", "1")
    tiny_model(seed=1).save_pretrained("other")
    tokenizer.save_pretrained("other")
    result = run("ask", "doc.txt.safetensors", "Why?", "-m", "other")
    assert result.status == 1 and str(model_folder) in result.err and str(Path("other").resolve()) in result.err

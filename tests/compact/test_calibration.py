import json
import random
from pathlib import Path

import pytest
import torch

import kvpack
from kvpack.compact import calibration, settings
from kvpack.compact.predictors import find_predictor
from kvpack.compact.settings import effort_for, make_settings
from kvpack.engines.transformers.identity import identify
from tests.tiny import QUESTIONS, TEXT, tiny_model


def prose(seed, num_words=150):
    return " ".join(random.Random(seed).choices(TEXT.split(), k=num_words))


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "TEXT_TOKENS", (300, 400, 300))
    monkeypatch.setattr(calibration, "FEWEST_TOKENS", 1000)
    monkeypatch.setattr(calibration, "_EFFORT", effort_for(make_settings(), 400))
    monkeypatch.setattr(calibration, "_TRIAL_PROBES", 2)
    monkeypatch.setattr(settings, "_PREDICTED_ABOVE", {"fast": 50, "standard": 50})
    monkeypatch.setattr(calibration, "_TRIAL_NOISE", 100)


def calibrated(model, tokenizer):
    return kvpack.calibrate(model, tokenizer, [prose(1), prose(2)])


def stages_of(model, tokenizer, text=TEXT, **options):
    stages = set()
    kvpack.build(model, tokenizer, text, progress=lambda stage, *_: stages.add(stage), **options)
    return stages


def test_builds_use_the_predictor_of_their_own_model_until_it_is_deleted(model, tokenizer):
    before = kvpack.build(model, tokenizer, TEXT)
    result = calibrated(model, tokenizer)
    first, second = (kvpack.build(model, tokenizer, TEXT) for _ in range(2))
    assert first.header == second.header != before.header and first.header.num_slots == before.header.num_slots
    assert "Predicting more queries" in stages_of(tiny_model().bfloat16(), tokenizer)
    assert "Predicting more queries" not in stages_of(tiny_model("qwen3"), tokenizer)
    assert "Predicting more queries" not in stages_of(model, tokenizer, template_args={"enable_thinking": True})
    assert calibrated(tiny_model().bfloat16(), tokenizer).path == result.path
    result.path.unlink()
    assert kvpack.build(model, tokenizer, TEXT).header == before.header


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "smollm3", "phi3"])
def test_a_pack_with_a_predictor_beats_a_cut_document(tokenizer, family, kernels):
    calibrated(model := tiny_model(family), tokenizer)
    pack = kvpack.build(model, tokenizer, prose(3, 70), effort="fast", ratio=0.3)
    _, packed, cut, _ = kvpack.evaluate(model, tokenizer, pack, QUESTIONS).scores
    assert packed.kl < 0.8 * cut.kl


@pytest.mark.parametrize(
    "options", [{"keep_recent": 9}, {"bits": 4}, {"portable": True}, {"part_tokens": 100}], ids=str
)
def test_every_kind_of_pack_is_built_with_it(model, tokenizer, options):
    calibrated(model, tokenizer)
    pack = kvpack.build(model, tokenizer, TEXT, ratio=0.5, **options).append(model, tokenizer, " It rains.")
    assert pack.fidelity > 0.3


def test_the_file_holds_no_text_and_its_size_does_not_depend_on_it(model, tokenizer):
    stored = calibrated(model, tokenizer).path.read_bytes()
    assert not any(word.encode() in stored for word in ("Orrin", "bicycles", "Captain"))
    assert kvpack.calibrate(model, tokenizer, prose(4, 900)).path.stat().st_size == len(stored)
    assert all(each.dtype == torch.float32 for layer in find_predictor(identify(model, tokenizer)) for each in layer)


def test_only_as_many_texts_are_read_as_are_needed(model, tokenizer):
    texts = (prose(seed) for seed in range(1000))
    assert kvpack.calibrate(model, tokenizer, texts).tokens in range(690, 701)
    assert len(list(texts)) > 980


def test_a_predictor_that_does_harm_is_not_stored(model, tokenizer, monkeypatch):
    monkeypatch.setattr(calibration, "_TRIAL_NOISE", -100)
    with pytest.raises(kvpack.ModelError, match="was not stored"):
        calibrated(model, tokenizer)
    assert find_predictor(identify(model, tokenizer)) is None


def test_a_damaged_predictor_is_named_and_other_files_are_passed_over(model, tokenizer):
    path = calibrated(model, tokenizer).path
    path.with_name("0.safetensors").write_text("not one")
    assert "Predicting more queries" in stages_of(model, tokenizer)
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(kvpack.KvpackError, match=f"{path.name} is damaged. Delete it"):
        kvpack.build(model, tokenizer, TEXT)


def test_the_command_reads_a_folder_as_a_build_does(run):
    Path("docs").mkdir()
    for name, seed in {"a.txt": 1, "copy.txt": 1, ".hidden.txt": 2, "broken.pdf": 3}.items():
        Path("docs", name).write_text(prose(seed))
    refused = run("calibrate", "docs")
    assert refused.status == 1 and "Give more documents" in refused.err
    assert run("calibrate", "missing.txt").status == 1
    Path("docs/b.md").write_text(prose(4))
    assert Path(json.loads(run("calibrate", "docs", "--json").out)["path"]).is_file()
    assert "Delete the file" in run("calibrate", "docs/a.txt", "docs/b.md").out

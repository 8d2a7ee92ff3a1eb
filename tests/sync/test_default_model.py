from pathlib import Path

import pytest

import kvpack
from kvpack import machine
from kvpack.engines import models
from kvpack.engines.transformers import loading
from tests.tiny import tiny_config, tiny_model


@pytest.fixture
def on_machine(monkeypatch):
    def on_machine(gigabytes, features=("avx2",), cores=1):
        monkeypatch.delenv("KVPACK_MODEL", raising=False)
        monkeypatch.setattr(machine, "total_memory", lambda: gigabytes * 1e9)
        monkeypatch.setattr(machine, "cpu_features", lambda: features)
        monkeypatch.setattr(machine, "num_cores", lambda: cores)

    return on_machine


@pytest.mark.parametrize(
    ("facts", "size"), [((16,), "1.7B"), ((8,), "360M"), ((16, (), 2), "360M"), ((16, (), 8), "1.7B")]
)
def test_the_default_suits_the_machine_unless_the_user_has_one(on_machine, monkeypatch, facts, size):
    on_machine(*facts)
    assert models.default_model() == f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    monkeypatch.setenv("KVPACK_MODEL", "mine")
    assert models.default_model([models.SMALL_DEFAULT]) == "mine"


def test_a_pack_keeps_the_default_of_those_beside_it(run, on_machine, monkeypatch, tokenizer):
    for seed, name in enumerate(("SMALL", "LARGE", "STRANGE")):
        tiny_model(seed=seed).save_pretrained(name)
        tokenizer.save_pretrained(name)
        monkeypatch.setattr(models, f"{name}_DEFAULT", str(Path(name).resolve()), raising=False)

    def model_of(pack, *options):
        assert run("build", "doc.txt", "-o", pack, "--ratio", "1", *options).status == 0
        return Path(kvpack.read_header(pack).model.name).name

    Path("apart").mkdir()
    on_machine(8)
    assert model_of("a.safetensors") == "SMALL"
    on_machine(16)
    assert model_of("a.safetensors") == model_of("b.safetensors") == "SMALL"
    assert model_of("apart/a.safetensors", "-m", "STRANGE") == "STRANGE"
    assert model_of("apart/b.safetensors") == "LARGE"


def test_a_dry_run_names_the_download_and_the_smaller_model(run, on_machine, monkeypatch, tokenizer):
    on_machine(16)
    monkeypatch.setattr(loading.AutoConfig, "from_pretrained", lambda *_, **__: tiny_config())
    monkeypatch.setattr(loading.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    monkeypatch.setattr(loading, "local_file", lambda *_: None)
    said = run("build", "doc.txt", "--dry-run").err
    assert f"would download {models.LARGE_DEFAULT} (about 0.0 GB; -m {models.SMALL_DEFAULT} is smaller" in said

"""Quantised weights, unfinished downloads, other tokenizers, and what a model costs before it is there."""

import json
import shutil
from importlib.resources import files
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import kvpack
from kvpack import machine
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers import loading
from tests.tiny import TEXT, next_logits, tiny_config, tiny_model, whole_prompt

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.15}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    tiny_model(**WIDE).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("wide"))
    tokenizer.save_pretrained(folder)
    return folder


def with_bitsandbytes(folder, saved, **options):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(**options)
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu").save_pretrained(saved)


def with_torchao(folder, saved):
    from transformers import TorchAoConfig

    config = TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2))
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu").save_pretrained(saved)


def with_compressed_tensors(folder, saved):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor

    model = AutoModelForCausalLM.from_pretrained(folder)
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"}}
    library.apply_quantization_config(
        model, library.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        layer.weight_scale.data = layer.weight.data.abs().amax(dim=1, keepdim=True) / 7
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(saved)
    compressor.update_config(saved)


CHECKPOINTS = {
    "bitsandbytes 4": lambda *folders: with_bitsandbytes(*folders, load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "bitsandbytes 8": lambda *folders: with_bitsandbytes(*folders, load_in_8bit=True),
    "torchao": with_torchao,
    "compressed-tensors": with_compressed_tensors,
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@torch.no_grad()
def test_a_quantised_checkpoint_is_a_model_of_its_own(kind, folder, tokenizer, tmp_path):
    CHECKPOINTS[kind](folder, tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pack = kvpack.build(kvpack.load_model(tmp_path, dtype="float32")[0], tokenizer, TEXT, ratio=1, bits=32)
    assert pack.header.model.quantization == kind.split()[0]
    model = pack.load_model(dtype="float32")[0]
    expected = model(whole_prompt(pack, kvpack.Session(pack, model, tokenizer).prepare("Why?"))).logits[0, -1].float()
    assert (next_logits(pack, model, tokenizer, "Why?") - expected).norm() < 0.05 * expected.norm()
    with pytest.raises(kvpack.ModelMismatchError, match="quantised otherwise"):
        pack.verify(*kvpack.load_model(folder))
    with pytest.raises(kvpack.OptionError, match="quantised already"):
        kvpack.load_model(tmp_path, quantize=4)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_model_that_is_quantised_on_loading_is_still_its_checkpoint(bits, folder, tokenizer, tmp_path):
    pytest.importorskip("bitsandbytes")
    plain, small = kvpack.load_model(folder), kvpack.load_model(folder, quantize=bits)
    size = pytest.importorskip("torchao.utils").get_model_size_in_bytes
    assert size(small[0]) < 0.8 * size(plain[0])
    pack = kvpack.build(*small, TEXT, ratio=0.3)
    assert pack.fidelity > 0.5 and kvpack.Session(pack, *plain).ask("Why?", max_new_tokens=1).token_ids
    assert kvpack.Session(kvpack.build(*plain, TEXT, ratio=1), *small).ask("Why?", max_new_tokens=1).token_ids
    assert kvpack.Session(pack).model.is_quantized
    assert not getattr(kvpack.Session(pack, quantize="none").model, "is_quantized", False)

    tuned = AutoModelForCausalLM.from_pretrained(folder)
    tuned.model.layers[1].self_attn.q_proj.weight.data *= 1.03  # Less than the rounding, and in no norm.
    tuned.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(kvpack.ModelMismatchError, match="other weights"):
        pack.verify(*kvpack.load_model(tmp_path, quantize=bits))


def test_a_folder_remembers_that_it_was_quantised(run, folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    (tmp_path / "docs").mkdir()
    for name, more in (("a.txt", ["-m", folder, "--quantize", 4]), ("b.txt", [])):
        (tmp_path / "docs" / name).write_text(f"The file {name}")
        assert run("build", "docs", "--effort", "fast", *more).status == 0
    assert kvpack.read_header("docs/b.txt.safetensors").model.quantization == "4"
    assert run("ask", "docs", "File?", "--quantize", 5).status == 2


def test_a_model_without_its_tokenizer_is_refused(tmp_path):
    tiny_model("gemma3_text").save_pretrained(tmp_path)
    with pytest.raises(kvpack.ModelError, match="tokenizer"):
        kvpack.load_model(tmp_path)


def test_an_unfinished_download_is_finished(monkeypatch, tokenizer):
    def from_pretrained(name, local_files_only=False, **options):
        return type("Empty", (list,), {"added_tokens_decoder": {}})() if local_files_only else tokenizer

    monkeypatch.setattr(loading, "load_config", lambda *_: tiny_config())
    monkeypatch.setattr(loading, "_is_downloaded", lambda *_: True)
    monkeypatch.setattr(loading.AutoTokenizer, "from_pretrained", from_pretrained)
    assert loading.load_tokenizer("some/model", None)[1] is tokenizer


def test_a_tokenizer_from_mistral_common_words_a_prompt_as_it_would_itself(tmp_path):
    pytest.importorskip("mistral_common")
    from transformers import MistralCommonBackend

    whole = json.loads((files("mistral_common") / "data" / "tekken_240911.json").read_text())
    whole["vocab"] = whole["vocab"][:600]
    whole["config"] |= {"num_vocab_tokens": 600, "default_vocab_size": 1600}
    (tmp_path / "tekken.json").write_text(json.dumps(whole))
    own = MistralCommonBackend(tmp_path / "tekken.json")
    prompt = Prompt(own)
    expected = own.apply_chat_template([{"role": "user", "content": "A ferry\n\nWhy?"}])["input_ids"]
    assert prompt.prefix_ids() + prompt.document("A ferry")[0] + prompt.question("Why?") == expected
    model = tiny_model("mistral", vocab_size=1600)
    pack = kvpack.build(model, own, TEXT, effort="fast")
    assert kvpack.Session(pack, model, own).ask("Why?", max_new_tokens=2).token_ids


def test_a_dry_run_and_a_report_need_no_weights(run, model_folder, tmp_path):
    shutil.copytree(model_folder, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    timed, bare = (
        json.loads(run("build", "doc.txt", "--dry-run", "--json", "-m", each).out) for each in (model_folder, "bare")
    )
    assert bare["bytes"] == pytest.approx(timed["bytes"], abs=200) and bare["seconds"] == 0 < timed["seconds"]
    assert bare["files"][0]["memory"] == timed["files"][0]["memory"] > 2 * tiny_model().num_parameters()
    assert "its family is tested" in run("models", "bare").out and "SmolLM3-3B" in run("models").out
    tiny_config("deepseek_v3").save_pretrained(tmp_path / "latent")
    refused = run("models", "latent")
    assert refused.status == 1 and "latent attention" in refused.err


@pytest.mark.real
def test_the_tried_models_figures_are_those_of_their_configurations():
    assert [kvpack.check_model(each.name) for each in kvpack.tried_models()] == list(kvpack.tried_models())


@pytest.mark.parametrize(
    ("membership", "folder", "names", "prefix"),
    [
        ("0::/a/b", "a", ("max", "current"), ""),
        ("4:memory:/elsewhere", "memory", ("limit_in_bytes", "usage_in_bytes"), "total_"),
    ],
)
def test_free_memory_is_the_containers(tmp_path, monkeypatch, membership, folder, names, prefix):
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "own")
    (tmp_path / "own").write_text(membership)
    (tmp_path / folder).mkdir()
    for name, text in {
        names[0]: "1000",
        names[1]: "700",
        "stat": f"{prefix}inactive_file 50\n{prefix}active_file 5",
    }.items():
        (tmp_path / folder / f"memory.{name}").write_text(text)
    assert machine.free_memory() == 355
    (tmp_path / folder / f"memory.{names[0]}").write_text("max")
    assert machine.free_memory() > 10**6


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that transformers asks the hub for. None is given."""
    pytest.importorskip("kernels")
    asked = []

    def refuse(what, *args, **kwargs):
        asked.append(what if isinstance(what, str) else "its layers")
        raise ConnectionError

    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", refuse, raising=False)
    monkeypatch.setattr("transformers.integrations.hub_kernels._kernels_kernelize", refuse, raising=False)
    return asked


def saved_with(folder, model, tokenizer, settings, weights=None):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    if weights is not None:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
    ids=str,
)
def test_no_kernel_is_fetched_from_the_hub(fetched, settings, tokenizer, tmp_path):
    stock = tiny_model("qwen3_moe")
    assert kvpack.check_model(saved_with(tmp_path, stock, tokenizer, settings)).status == "tested"
    model, ids = kvpack.load_model(tmp_path, dtype="float32")[0], torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(model(ids).logits, stock(ids).logits)
    assert not fetched


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_mxfp4_weights_are_unpacked_and_counted_so(fetched, dtype, monkeypatch, tokenizer, tmp_path):
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", lambda *_: True)
    stock, weights = tiny_model("gpt_oss", intermediate_size=32).bfloat16(), {}
    for name, weight in stock.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):  # Each byte holds two ones, and 127 is a scale of 1.
            weights[f"{name}_blocks"] = torch.full((4, weight.shape[2], 1, 16), 0x22, dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.full((4, weight.shape[2], 1), 127, dtype=torch.uint8)
        else:
            weights[name] = weight
    saved_with(tmp_path, stock, tokenizer, {"quantization_config": {"quant_method": "mxfp4"}}, weights)
    model, _ = kvpack.load_model(tmp_path, dtype=dtype)
    assert (model.model.layers[0].mlp.experts.down_proj == 1).all() and not fetched
    pack = kvpack.build(model, tokenizer, TEXT, effort="fast")
    assert kvpack.Session(pack, model, tokenizer).ask("Who?", max_new_tokens=2).token_ids
    assert kvpack.check_model(tmp_path).weight_bytes == 2 * stock.num_parameters()


def test_fp8_weights_are_unpacked_on_a_gpu_that_has_a_hub_kernel_for_them(fetched, monkeypatch, tokenizer, tmp_path):
    card = SimpleNamespace(is_available=lambda: True, get_device_capability=lambda: (9, 0))
    with_card = type("Torch", (), {"cuda": card, "__getattr__": lambda _, name: getattr(torch, name)})()
    monkeypatch.setattr("transformers.quantizers.quantizer_finegrained_fp8.torch", with_card)
    stock, weights = tiny_model(), {}
    for name, weight in stock.state_dict().items():
        weights[name] = weight.to(torch.float8_e4m3fn) if "_proj" in name else weight
        if "_proj" in name:
            weights[f"{name}_scale_inv"] = torch.ones(len(weight) // 16, weight.shape[1] // 16)
            weight.copy_(weights[name])
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}
    model, _ = kvpack.load_model(saved_with(tmp_path, stock, tokenizer, settings, weights), dtype="float32")
    torch.testing.assert_close(model(ids := torch.tensor([[5, 6, 7]])).logits, stock(ids).logits)
    assert not fetched


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization_config": {"quant_method": "eetq"}},
        {"quantization_config": {"quant_method": "nvfp4"}},
        {"attn_implementation": "kernels-community/flash-attn2"},
    ],
    ids=str,
)
def test_a_model_that_needs_a_hub_kernel_is_refused(fetched, settings, model, tokenizer, tmp_path):
    with pytest.raises(kvpack.ModelError, match="code from the hub"):
        kvpack.load_model(saved_with(tmp_path, model, tokenizer, settings))
    assert not fetched

"""GGUF files: their tensors against the gguf package, and their models and tokenizers against transformers."""

import json
import math
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import CONFIG_MAPPING, LlamaTokenizer, PreTrainedTokenizerFast

import kvpack
from kvpack.engines.checkpoint import open_checkpoint
from kvpack.engines.gguf.files import Tensor, read_table
from kvpack.engines.gguf.names import locate_file
from kvpack.engines.gguf.vocabulary import stop_ids_of, tokenizer_of
from kvpack.engines.models import ModelSpec
from kvpack.engines.prompt import Prompt
from tests.engines.llama_server import write_gguf
from tests.tiny import CHATML, SPECIAL, TEXT, next_logits, tiny_model

Kind = gguf.GGMLQuantizationType
TOKENS = torch.arange(100, 170)
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3["original_max_position_embeddings"] = 512
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 256}
_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "long_factor": [1.5, 3.0], "short_factor": [1.0, 1.25]}
_GEMMA3_ROPE = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
_GEMMA3_ROPE["full_attention"] = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
_GEMMA4 |= {"global_head_dim": 16}
_WINDOW = {"attention.sliding_window": 24}
_GEMMA4_FIELDS = {**_WINDOW, "attention.sliding_window_pattern": [True, False] * 2, "attention.key_length_swa": 8}
_GEMMA4_FIELDS |= {"attention.value_length_swa": 8, "rope.dimension_count_swa": 8, "rope.freq_base_swa": 1e4}
_EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 16}
# A family, changes to its tiny configuration, and what the file has beside the usual fields and tensors.
MODELS = {
    "llama 3": ("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True, "attention_bias": True}, {}),
    "mistral": ("mistral", {}, {}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "sliding_window": None, "layer_types": None}, {}),
    "qwen3 with yarn": (
        "qwen3",
        {"rope_parameters": _YARN, "head_dim": 16},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256},
    ),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}, _EXPERTS),
    "olmo2": ("olmo2", {}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": None}, {}),
    "granite": (
        "granite",
        {"residual_multiplier": 0.22, "embedding_multiplier": 12.0, "logits_scaling": 8.0},
        {"attention.scale": 0.2, "residual_scale": 0.22, "embedding_scale": 12.0, "logit_scale": 8.0},
    ),
    "phi3": (
        "phi3",
        {"rope_parameters": _LONG, "original_max_position_embeddings": 512},
        {"rope.dimension_count": 4, "rope.scaling.original_context_length": 512, "rope.scaling.attn_factor": 1.0541},
        {f"rope_factors_{each}.weight": torch.tensor(_LONG[f"{each}_factor"]) for each in ("long", "short")},
    ),
    "gemma2": (
        "gemma2",
        {"query_pre_attn_scalar": 8, "attn_implementation": None},
        {**_WINDOW, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 30.0},
    ),
    "Ollama's gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 8, "num_hidden_layers": 6, "layer_types": None}
        | {"max_position_embeddings": 131_072, "rope_parameters": _GEMMA3_ROPE},
        {**_WINDOW, "rope.freq_base": None, "attention.layer_norm_rms_epsilon": None},
        {"v.patch_embedding.weight": torch.ones(2, 2), "mm.mm_soft_emb_norm.weight": torch.ones(2)},
    ),
    "gemma4 E4B": (
        "gemma4_text",
        _GEMMA4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 260},
        _GEMMA4_FIELDS | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 8},
    ),
    "gemma4 26B": (
        "gemma4_text",
        _GEMMA4
        | {"num_key_value_heads": 4, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
        | {"hidden_size_per_layer_input": 0},
        _GEMMA4_FIELDS | _EXPERTS | {"embedding_length_per_layer_input": 0},
    ),
}


def varied(family="llama", seed=0, **changes):
    """Its norms differ from one another, so that two that are swapped show."""
    model = tiny_model(family, seed, **changes)
    for weight in (weight for weight in model.state_dict().values() if weight.ndim == 1):
        weight += 0.2 * torch.randn_like(weight)
    return model


def opened(path):
    return open_checkpoint(ModelSpec(str(path)))


@torch.no_grad()
def written(name, tokenizer, folder):
    """The first file of a model in MODELS, and the original's logits for TOKENS."""
    family, changes, fields, *tensors = MODELS[name]
    if family == "gemma4_text" and not hasattr(CONFIG_MAPPING[family], "kv_sharing_modes"):
        pytest.skip("needs the newest transformers")
    original = varied(family, **changes)
    write_gguf(original, tokenizer, folder / "m.gguf", fields=fields, tensors=dict(*tensors), split=15)
    return min(folder.iterdir()), original(TOKENS[None]).logits[0]


@pytest.mark.parametrize("name", MODELS)
def test_a_gguf_gives_the_logits_of_its_original(name, tokenizer, tmp_path):
    _, expected = written(name, tokenizer, tmp_path)
    model, _ = kvpack.load_model(max(tmp_path.iterdir()), dtype="float32")
    torch.testing.assert_close(model(TOKENS[None]).logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if "Ollama" not in name])
def test_llama_cpp_reads_the_same_files_alike(name, tokenizer, tmp_path):
    """A mistake that kvpack's reader and these tests' writer share would show nowhere else."""
    path, expected = written(name, tokenizer, tmp_path)
    options = {"n_ctx": 128, "n_threads": 1, "n_threads_batch": 1, "type_k": 0, "type_v": 0}
    model = pytest.importorskip("llama_cpp").Llama(str(path), logits_all=True, verbose=False, **options)
    model.eval(TOKENS.tolist())
    # llama.cpp looks GELU up in a table of float16.
    assert np.linalg.norm(model.scores[: len(TOKENS)] - expected.numpy()) < 0.01 * expected.norm()


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q4_K", "Q5_0", "IQ4_NL", "Q6_K", "BF16"])
def test_rows_blocks_and_samples_are_those_of_the_gguf_package(kind):
    block, size = gguf.GGML_QUANT_SIZES[kind := Kind[kind]]
    data = np.random.default_rng(0).integers(0, 256, (8, 512 // block * size), np.uint8)
    data[:, 1::2] &= 0b10111111  # No scale is infinite.
    tensor = Tensor((8, 512), kind, data, interleaved_head=4)
    expected = gguf.dequantize(data, kind)[[0, 2, 1, 3, 4, 6, 5, 7]]
    np.testing.assert_array_equal(tensor.read(1, 7), expected[1:7])
    np.testing.assert_array_equal(tensor.sample(places := np.arange(0, 4096, 37)), expected.flat[places])
    assert tensor.has_blocks == (kind.name not in ("Q6_K", "BF16"))
    if tensor.has_blocks:
        codes, scales, lows = tensor.read_blocks(1, 7)
        assert codes.dtype == (np.int8 if lows is None else np.uint8) and (lows is None or codes.max() == 15)
        weights = codes * scales.repeat(32, axis=1) + (0 if lows is None else lows.repeat(32, axis=1))
        np.testing.assert_array_equal(weights, expected[1:7])


@pytest.fixture(scope="module")
def files(tmp_path_factory, tokenizer):
    """A model's folder, GGUFs of it in 8 bits and in 4, and one of another model."""
    folder, wide = tmp_path_factory.mktemp("gguf"), {"intermediate_size": 64}
    (model := varied(**wide)).save_pretrained(folder / "original")
    tokenizer.save_pretrained(folder / "original")
    write_gguf(model, tokenizer, folder / "8.gguf", kind=Kind.Q8_0)
    write_gguf(model, tokenizer, folder / "4.gguf", kind=Kind.Q4_0)
    write_gguf(model, tokenizer, folder / "far.gguf", kind=Kind.Q8_0, fields={"rope.freq_base": 2e4})
    linear = {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}
    write_gguf(model, tokenizer, folder / "scaled.gguf", kind=Kind.Q8_0, fields=linear)
    write_gguf(varied(seed=1, **wide), tokenizer, folder / "other.gguf", kind=Kind.Q4_0)
    return folder


def built_with(name):
    return kvpack.build(*kvpack.load_model(name, dtype="float32"), TEXT, ratio=1, effort="fast")


def test_the_pack_of_an_original_is_asked_with_its_ggufs_alone(files):
    own = (pack := built_with(files / "original")).header.model
    for name in ("original", "8.gguf", "4.gguf"):
        opened(files / name).check(own)
    exact, (model, tokenizer) = next_logits(pack, *pack.load_model()), pack.load_model(files / "8.gguf")
    assert 0 < (next_logits(pack, model, tokenizer) - exact).norm() < 0.1 * exact.norm()
    model.lm_head.weight.data *= 2
    with pytest.raises(kvpack.ModelMismatchError):
        next_logits(pack, model, tokenizer)
    for name, cause in (("other.gguf", "other weights"), ("far.gguf", "position"), ("scaled.gguf", "position")):
        with pytest.raises(kvpack.ModelMismatchError, match=cause):
            opened(files / name).check(own)
        with pytest.raises(kvpack.ModelMismatchError, match=cause):
            pack.load_model(files / name)


@pytest.mark.slow
def test_a_pack_that_was_built_with_quantize_is_asked_with_a_gguf(files):
    pytest.importorskip("torchao")
    pack = kvpack.build(*kvpack.load_model(files / "original", quantize=8), TEXT, effort="fast")
    for engine in ("auto", "transformers"):
        assert kvpack.Session(pack, files / "8.gguf", engine=engine).ask("Who?", max_new_tokens=2).token_ids


def test_the_pack_of_a_gguf_takes_only_the_same_weights(files):
    own = (pack := built_with(files / "8.gguf")).header.model
    assert (own.name, own.quantization) == (str(files / "8.gguf"), "gguf")
    opened(files / "8.gguf").check(own)
    for name in ("original", "4.gguf"):
        with pytest.raises(kvpack.ModelMismatchError, match="that very GGUF"):
            opened(files / name).check(own)
        with pytest.raises(kvpack.ModelMismatchError):
            next_logits(pack, *pack.load_model(files / name))


def test_a_moved_gguf_is_named_once(files, run, tmp_path):
    (path := tmp_path / "a.gguf").write_bytes((files / "8.gguf").read_bytes())
    assert run("build", "doc.txt", "-m", "a.gguf", "--effort", "fast").status == 0
    question = ("ask", "doc.txt.safetensors", "Who is the captain?", "--max-new-tokens", "3")
    answer = run(*question)
    path.rename(tmp_path / "blob")
    assert answer.status == 0 and "Name its new place" in run(*question).err
    assert run("build", "doc.txt", "-m", "blob", "--effort", "fast").status == 0
    assert run(*question).out == answer.out


def test_a_checkpoint_and_its_tokenizer_need_no_torch(files, tmp_path):
    built_with(files / "8.gguf").save(tmp_path / "pack")
    script = (
        "import sys; from kvpack.format.files import read_header; from kvpack.engines import checkpoint, identity\n"
        "own = read_header(sys.argv[1]).model; opened = checkpoint.open_checkpoint(checkpoint.ModelSpec(own.name))\n"
        "opened.check(own); identity.cache_folder = lambda: checkpoint.Path(sys.argv[2])\n"
        "size = len(identity.own_tokenizer(own, opened.folder))\n"
        "print(size, {'torch', 'transformers', 'llama_cpp', 'mistral_common'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "pack", tmp_path]) == b"260 set()\n"


@pytest.mark.parametrize(
    ("fields", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture is mamba"),
        ({"block_count": None}, {}, "incomplete"),
        ({"block_count": 2**30}, {}, "lacks weights"),
        ({"expert_count": 8}, {}, "with experts"),
        ({"pooling_type": 1}, {}, "embedding model"),
        ({"attention.head_count_kv": [2, 1]}, {}, "differ in size"),
        ({"attention.head_count_kv": 1}, {}, "Cannot load"),
        ({"rope.dimension_count": 4}, {}, "part of each head"),
        ({"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.scaling.beta_fast": 9.0}, {}, "yarn"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "'falcon'"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "rwkv"),
        ({}, {"rope_freqs.weight": torch.tensor([3.0, 1, 2, 1])}, "scaled in an unknown way"),
        ({}, {"blk.0.attn_sinks.weight": torch.ones(4)}, "attn_sinks"),
        ({}, {"blk.0.attn_q_norm.weight": torch.ones(8)}, "no place for"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks weights"),
    ],
)
def test_what_would_run_wrongly_is_refused(fields, tensors, cause, model, tokenizer, tmp_path):
    with pytest.raises(kvpack.ModelError, match=cause):
        kvpack.load_model(write_gguf(model, tokenizer, tmp_path / "m.gguf", fields=fields, tensors=tensors))


def test_a_cut_or_damaged_file_raises_only_kvpacks_error(files, tmp_path):
    whole, rng = (files / "8.gguf").read_bytes(), np.random.default_rng(0)
    for length in (0, 3, 30, 2000, len(whole) - 40):
        (path := tmp_path / f"cut{length}.gguf").write_bytes(whole[:length])
        with pytest.raises(kvpack.ModelError, match="not a whole GGUF"):
            opened(path)
    num_refused = 0
    for at in rng.choice(whole.index(b"output.weight") + 50, 400, replace=False):
        (path := tmp_path / f"{at}.gguf").write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            opened(path)
            tokenizer_of(read_table(locate_file(path)))
        except kvpack.ModelError:
            num_refused += 1
    assert num_refused > 100


def test_parts_that_are_missing_or_renamed_are_reported(model, tokenizer, tmp_path):
    write_gguf(model, tokenizer, tmp_path / "m.gguf", split=15)
    first, second = sorted(tmp_path.iterdir())
    second.unlink()
    with pytest.raises(kvpack.ModelError, match=f"{second.name}.*all parts"):
        opened(first)
    with pytest.raises(kvpack.ModelError, match="one of 2 files"):
        opened(first.rename(tmp_path / "m.gguf"))
    with pytest.raises(kvpack.ModelError, match=r"folder of GGUF files.*m\.gguf"):
        kvpack.load_model(tmp_path)


SAMPLES = [TEXT, "It's 12,345 crowns.\n\n\t  价格 🙂<|end|>", "<|start|>user\nthe  ferry "]


def described(tokenizer, folder, **fields):
    """The table of a GGUF with this tokenizer."""
    fields = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    model = tiny_model(vocab_size=len(tokenizer))
    return read_table(locate_file(write_gguf(model, tokenizer, folder / "m.gguf", fields=fields)))


def test_a_byte_level_tokenizer_is_made_again(tmp_path):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator(SAMPLES, trainer)
    original = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML, eos_token="<pad>")
    own = tokenizer_of(table := described(original, tmp_path))
    assert [own.encode(each) for each in SAMPLES] == [original.encode(each) for each in SAMPLES]
    assert own.decode(own.encode(SAMPLES[1])) == SAMPLES[1]
    assert own.convert_ids_to_tokens(sorted(stop_ids_of(table))) == ["<pad>", "<|end|>"]


def test_sentencepiece_merges_follow_from_the_scores(tmp_path):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{each:02X}>" for each in range(256))]
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=350, special_tokens=special))
    trained = json.loads(backend.to_str())["model"]
    original = LlamaTokenizer(vocab=trained["vocab"], merges=list(map(tuple, trained["merges"])), add_bos_token=True)
    fields = {"model": "llama", "merges": None, "add_bos_token": None, "bos_token_id": 1}
    own = tokenizer_of(described(original, tmp_path, scores=[-math.sqrt(at) for at in range(350)], **fields))
    assert [own.encode(each) for each in SAMPLES] == [original.encode(each) for each in SAMPLES]
    assert own.backend_tokenizer.decode(own.encode(SAMPLES[1])) == SAMPLES[1]


@pytest.mark.parametrize(
    ("architecture", "thinks", "expected"),
    [
        ("gemma3", False, "<start_of_turn>user\nBe brief.\n\n|\n\nWhy?<end_of_turn>\n<start_of_turn>model\n"),
        (
            "gemma4",
            False,
            "<|turn>system\nBe brief.<turn|>\n<|turn>user\n|\n\nWhy?<turn|>\n<|turn>model\n"
            "<|channel>thought\n<channel|>",
        ),
        ("gemma4", True, "<|turn>system\n<|think|>\nBe brief.<turn|>\n<|turn>user\n|\n\nWhy?<turn|>\n<|turn>model\n"),
    ],
)
def test_gemma_without_a_template_is_prompted_as_by_ollama(architecture, thinks, expected, tokenizer, tmp_path):
    table = described(tokenizer, tmp_path, bos_token_id=1)
    table.fields.update({"general.architecture": architecture, "tokenizer.chat_template": None})
    prompt = Prompt(own := tokenizer_of(table), "Be brief.", {"enable_thinking": thinks})
    assert own.decode(prompt.prefix_ids() + prompt.text("|") + prompt.question("Why?")) == f"<s>{expected}"

"""GGUF files of Llama-like models, and a real llama-server on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import gguf
import pytest

import kvpack
from kvpack.engines.llama_server import LlamaServer

needs_engine = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server: make llama")
_UNMAPPED = {
    **{"experts.down_proj": "ffn_down_exps.weight", "layer_scalar": "layer_output_scale.weight"},
    **{"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"},
}


def write_gguf(model, tokenizer, path, *, pre="gpt-2", kind=None, fields=None, tensors=None, split=0):
    """As llama.cpp's converter does. kind quantises the matrices. A field or a tensor that is None is left out."""
    config = model.config
    family = config.model_type.removesuffix("_text").replace("_", "").replace("mistral", "llama")
    writer = gguf.GGUFWriter(path, family, split_max_tensors=split)
    layers = config.per_layer_config if family == "gemma4" else [config]
    head_size, heads = layers[-1].head_dim, [each.num_key_value_heads for each in layers]
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(heads if heads[1:] else heads[0])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(base := rope["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    writer.add_token_types([kinds[index in tokenizer.added_tokens_decoder] for index in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["ā Ă"])  # It refuses an empty list.
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template or "")
    for name, value in (fields or {}).items():
        name = name if name.startswith(("tokenizer.", "general.")) else f"{family}.{name}"
        writer.kv_data[0].pop(name, None)
        if value is not None:
            types = gguf.GGUFValueType
            writer.add_key_value(name, value, types.UINT32 if type(value) is int else types.get_type(value))

    names, arrays = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers), {}
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if family in ("llama", "smollm3", "granite") and name.split(".")[-2] in ("q_proj", "k_proj"):
            # Row 2i of a head is its old row i, and row 2i + 1 its old row i + D / 2.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        if family in ("gemma2", "gemma3") and name.endswith("norm.weight"):
            weight = weight + 1
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if name.endswith("experts.gate_up_proj"):
            arrays[f"{block}.ffn_gate_exps.weight"], arrays[f"{block}.ffn_up_exps.weight"] = weight.chunk(2, dim=1)
        elif own := next((own for ending, own in _UNMAPPED.items() if name.endswith(ending)), None):
            arrays[f"{block}.{own}"] = weight
        else:
            arrays[names.get_name(name, (".weight", ".bias"))] = weight
    if rope["rope_type"] in ("llama3", "proportional"):
        rotary, half = model.base_model.rotary_emb, head_size // 2
        scaled = rotary.inv_freq if rope["rope_type"] == "llama3" else rotary.full_attention_inv_freq
        arrays["rope_freqs.weight"] = (base ** -scaled.new_tensor(range(half)).div(half) / scaled).clamp(max=1e30)
    for name, weight in (arrays | (tensors or {})).items():
        if weight is not None and kind and weight.ndim > 1:
            writer.add_tensor(name, gguf.quantize(weight.contiguous().numpy(), kind), raw_dtype=kind)
        elif weight is not None:
            writer.add_tensor(name, weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def llama_server(weights, folder, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", weights, "--host", "127.0.0.1", "--port", str(port), "--slot-save-path", folder]
    process = subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    server, deadline = LlamaServer(f"http://127.0.0.1:{port}"), time.monotonic() + 120
    try:
        while True:
            try:
                server.get("/health")
                break
            except kvpack.ExportError:
                assert process.poll() is None and time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.05)
        yield server
    finally:
        process.terminate()
        process.wait()

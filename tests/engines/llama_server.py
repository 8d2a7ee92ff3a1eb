"""GGUF files of Llama-like models, and a real llama-server on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

import kvpack
from kvpack.engines.llama_server import LlamaServer

gguf = pytest.importorskip("gguf")
needs_engine = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server: make llama")


def write_gguf(model, tokenizer, path, *, pre="default"):
    config = model.config
    kind = {"mistral": "llama"}.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, kind)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(base := config.rope_parameters["rope_theta"])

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

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight, half = weight.detach(), config.head_dim // 2
        if kind == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Row 2i of a head is its old row i, and row 2i + 1 its old row i + D / 2.
            order = [row // 2 + half * (row % 2) for row in range(config.head_dim)]
            weight = weight.view(-1, config.head_dim, weight.shape[1])[:, order].flatten(0, 1)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.numpy())
    if config.rope_parameters["rope_type"] == "llama3":
        scaled = model.base_model.rotary_emb.inv_freq
        writer.add_tensor("rope_freqs.weight", (base ** -scaled.new_tensor(range(half)).div(half) / scaled).numpy())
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

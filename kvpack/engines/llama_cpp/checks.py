"""Is llama.cpp's model the pack's own? A state restores into any model of the same shape, and then answers wrongly."""

import uuid
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.engines.llama_cpp.cells import as_states, in_engine_order
from kvpack.engines.llama_cpp.client import LlamaServer
from kvpack.engines.llama_cpp.families import FAMILIES
from kvpack.engines.llama_cpp.state import StateLayout, decode
from kvpack.engines.transformers.prefill import prefill
from kvpack.errors import ExportError, ModelMismatchError
from kvpack.format.header import ModelIdentity

# Relative errors. Norms are never quantised, and bfloat16 alone moves a weight by up to 0.4%.
EXACT, QUANTISED_WEIGHTS = 0.004, 0.35
# Of the server's own keys and values. docs/llama-server.md has the measurements behind these.
CLOSE_STATES, FAR_STATES = 0.04, 0.25
_FLOATS = ("F32", "F16", "BF16")


def check_gguf(path: Path, model: PreTrainedModel, tokenizer: Any, identity: ModelIdentity) -> list[str]:
    """Compare its settings, its vocabulary, and each layer's norm and key weights. Returns notes for the user."""
    try:
        reader = gguf.GGUFReader(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except OSError as error:
        raise ExportError(
            f"Cannot read {path}: {error.strerror}. Name the GGUF file that llama-server runs."
        ) from error
    except (ValueError, IndexError, KeyError) as error:
        raise ExportError(f"{path} is not a whole GGUF file. Name the one that llama-server runs.") from error

    def require(is_same: bool, what: str) -> None:
        if not is_same:
            raise ModelMismatchError(
                f"This pack was built with {identity.label}, and {path.name} has {what}. Use a GGUF of that model, or "
                "rebuild the pack with the model behind this one."
            )

    kind, config = FAMILIES[identity.family].architecture, model.config
    require(fields.get("general.architecture") == kind, "another architecture")
    sizes = {
        "block_count": len(identity.windows),
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": identity.heads,
        "attention.key_length": identity.head_size,
        "rope.dimension_count": identity.head_size,
    }
    for name, size in sizes.items():
        require(fields.get(f"{kind}.{name}", size) == size, f"another {name}")
    tokens = fields.get("tokenizer.ggml.tokens", [])
    # A converter may respell added tokens and fill gaps.
    own = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    require(sum(a == b for a, b in zip(tokens, own, strict=False)) > 0.98 * len(own), "another vocabulary")

    tensors = {tensor.name: tensor for tensor in reader.tensors}
    turns = torch.arange(0, identity.head_size, 2) / identity.head_size
    frequencies = fields.get(f"{kind}.rope.freq_base", 10_000.0) ** -turns
    if "rope_freqs.weight" in tensors:
        frequencies /= _floats(tensors["rope_freqs.weight"])
    is_scaled = fields.get(f"{kind}.rope.scaling.type", "none") != "none"
    ours = torch.tensor(next(iter(identity.frequencies.values())))
    require(not is_scaled and torch.allclose(frequencies, ours, rtol=1e-4, atol=0), "other position settings")

    is_quantised = False
    for index, layer in enumerate(model.base_model.layers):
        by_head = layer.self_attn.k_proj.weight.T.unflatten(1, (identity.heads, -1))
        weights = {
            "attn_norm": layer.input_layernorm.weight,
            "attn_k": in_engine_order(identity.family, by_head).flatten(1).T,
        }
        for name, weight in weights.items():
            # One file of a split GGUF has only some of the tensors.
            if (tensor := tensors.get(f"blk.{index}.{name}.weight")) is not None:
                is_float, theirs = tensor.tensor_type.name in _FLOATS, _floats(tensor)
                is_quantised |= not is_float
                most = EXACT if is_float else QUANTISED_WEIGHTS
                require(theirs.shape == weight.shape and _error(theirs, weight.detach()) <= most, "other weights")
    note = f"{path.name} is quantised, so answers will differ more than the pack's fidelity says. f16 is closest."
    return [note] if is_quantised else []


def check_server(
    server: LlamaServer, folder: Path, model: PreTrainedModel, identity: ModelIdentity, token_ids: list[int]
) -> tuple[StateLayout, list[str]]:
    """Have it read these tokens and save its state in the folder. That shows its layout, and its model as it runs."""
    probe = folder / f".kvpack-{uuid.uuid4().hex}.tmp"
    # It has to write one token, and fails if that is not valid UTF-8.
    forced = [[token_ids[-1], 1000]]
    server.post("/completion", prompt=token_ids, n_predict=1, id_slot=0, cache_prompt=False, logit_bias=forced)
    server.post("/slots/0?action=save", filename=probe.name)
    try:
        data = probe.read_bytes()
        probe.unlink()
    except OSError as error:
        raise ExportError(
            f"The server does not save its slots in {folder}. Give its --slot-save-path as -o."
        ) from error
    full = prefill(model, token_ids)
    ours = as_states(identity.family, full.keys, full.values)
    layout, *theirs = decode(data, (ours[0].shape[0], ours[0].shape[1], ours[0].shape[2]))
    # The first token's states are far larger than the others, or far smaller.
    errors = [
        np.mean([_error(torch.tensor(a[1:]), torch.tensor(b[1:])) for a, b in zip(*pair, strict=True)])
        for pair in zip(theirs, ours, strict=True)
    ]
    if not (worst := float(np.max(errors))) <= FAR_STATES:
        raise ModelMismatchError(
            f"The server's keys and values are {worst:.0%} off those of {identity.label}. Run that model, with less "
            "quantisation and without adapters or --rope options."
        )
    return layout, (
        [f"The server's keys and values are {worst:.0%} off those of the pack's model."] if worst > CLOSE_STATES else []
    )


def _floats(tensor: Any) -> Tensor:
    try:
        return torch.tensor(gguf.dequantize(np.array(tensor.data), tensor.tensor_type))
    except NotImplementedError as error:
        raise ExportError(f"kvpack cannot check weights of type {tensor.tensor_type.name}. Use f16 or Q8_0.") from error


def _error(theirs: Tensor, ours: Tensor) -> float:
    return float((theirs.float() - ours.float()).norm() / ours.float().norm())

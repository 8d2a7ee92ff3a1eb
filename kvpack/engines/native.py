"""The layers of a model in kvpack's own CPU kernels, with weights of 8 or 4 bits. This needs no torch.

The weights are rounded on loading, or taken as they are from a GGUF. A forward pass is one program.
"""

import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kvpack.engines.array_engine import MAX_TOKENS
from kvpack.engines.checkpoint import Checkpoint, open_checkpoint
from kvpack.engines.identity import EMBEDDING, Weight, has_scaled_positions
from kvpack.engines.models import ModelSpec
from kvpack.engines.rounding import HEAD, matrices_of
from kvpack.errors import ModelError
from kvpack.format.header import ModelIdentity
from kvpack.format.slots import Floats
from kvpack.native.program import (
    BLOCK,
    HEAD_SIZES,
    NO_COMPILER,
    Kind,
    Matrix,
    Operation,
    Pass,
    Program,
    is_available,
    rounded_floats,
)
from kvpack.progress import Progress

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "olmo2", "smollm3", "granite")
_SETTINGS = {"max_position_embeddings", "rms_norm_eps"}
_KNOWN_NAME = re.compile(
    r"(lm_head|model\.(embed_tokens|norm))\.weight|model\.layers\.\d+\.("
    r"((input|post_attention|post_feedforward)_layernorm|self_attn\.[qk]_norm)\.weight"
    r"|(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.(weight|bias))"
)


class UnsupportedError(ModelError):
    """The native engine cannot run this model, and transformers may."""

    def __init__(self, label: str, what: str) -> None:
        super().__init__(f"The native engine cannot run {label}, which has {what}. Use transformers.")


def supported_checkpoint(
    own: ModelIdentity, spec: ModelSpec, download: Callable[[], None], progress: Progress
) -> Checkpoint:
    """The files of the packs' model, or an UnsupportedError."""
    obstacles = {
        f"the design {own.family}": own.family not in _FAMILIES,
        "sliding layers or scaled positions": any(own.windows) or has_scaled_positions(own),
        "an adapter": own.adapter is not None,
        f"heads of {own.head_size} numbers": own.head_size not in HEAD_SIZES,
        "heads that are rotated in part": [2 * len(each) for each in own.frequencies.values()] != [own.head_size],
    }
    _refuse(own.label, obstacles)
    if not is_available():
        progress(f"Answering is several times slower without a C compiler. {NO_COMPILER}", 0, 0)
        raise UnsupportedError(own.label, f"no compiled kernels. {NO_COMPILER}")
    if (checkpoint := open_checkpoint(spec, progress)) is None:
        download()
        if (checkpoint := open_checkpoint(spec)) is None:
            raise UnsupportedError(str(spec.name), "no safetensors files on this machine")
    config = checkpoint.config
    shapes = [each.shape for name, each in checkpoint.tensors.items() if name not in (EMBEDDING, HEAD)]
    obstacles = {
        "another activation than SiLU": config.get("hidden_act", "silu") != "silu",
        "a quantised checkpoint": "quantization_config" in config or "quantization" in config,
        "unusual weights or settings": not (_has_usual_names(checkpoint) and config.keys() >= _SETTINGS),
        f"a width that is no multiple of {BLOCK}": any(len(own) == 2 and np.mod(own, BLOCK).any() for own in shapes),
    }
    _refuse(checkpoint.label, obstacles)
    return checkpoint


def _refuse(label: str, obstacles: Mapping[str, bool]) -> None:
    for what, is_there in obstacles.items():
        if is_there:
            raise UnsupportedError(label, what)


def _has_usual_names(checkpoint: Checkpoint) -> bool:
    """A weight that the program does not know would be left out of it in silence."""
    return EMBEDDING in checkpoint.tensors and all(map(_KNOWN_NAME.fullmatch, checkpoint.tensors))


class NativeLayers:
    """Threads may share it, and run one after another."""

    takes_rotations = True

    def __init__(self, checkpoint: Checkpoint, own: ModelIdentity, bits: int) -> None:
        """The checkpoint must have passed as that of the model `own`, whose shapes the kernels trust."""
        self.folder, self.label, self.stop_ids = checkpoint.folder, checkpoint.label, checkpoint.stop_ids
        self.max_positions, self._checkpoint = checkpoint.config["max_position_embeddings"], checkpoint
        self._lock, self._embedding = threading.Lock(), checkpoint.tensors[EMBEDDING]
        writer = _Writer(checkpoint, own, matrices_of(checkpoint, bits))
        self._program, self._states, self._logits = Program(writer.operations), writer.states, writer.logits
        self._embedding_scale = own.attention.get("embedding_multiplier", 1)
        self._logit_scale = np.float32(1 / checkpoint.config.get("logits_scaling", 1))

    def weights(self) -> dict[str, Weight]:
        return self._checkpoint.weights()

    def run(self, own: Pass) -> Floats:
        states = np.concatenate([self._embedding.read(token, token + 1) for token in own.token_ids], dtype=np.float32)
        with self._lock:
            self._states[: len(states)] = states * self._embedding_scale
            self._program.run(own)
            return self._logits[: len(own.picked), : self._embedding.shape[0]] * self._logit_scale


class _Writer:
    """Writes a forward pass as operations, from the embeddings in `states` to `logits`.

    The families differ in little but which norms and biases they have, so the checkpoint's weights decide the design.
    """

    def __init__(self, checkpoint: Checkpoint, own: ModelIdentity, matrices: Mapping[str, Matrix]) -> None:
        self._tensors, self._matrices, self._epsilon = checkpoint.tensors, matrices, checkpoint.config["rms_norm_eps"]
        self._own, self._is_picked, self._buffers = own, False, dict[str, Floats]()
        self.operations: list[Operation] = []
        self.states = x = self._buffer("states", matrices[HEAD].width)
        for layer in range(len(own.windows)):
            path = f"model.layers.{layer}."
            # OLMo 2 normalises each block's output, where the others normalise its input.
            is_before = f"{path}input_layernorm.weight" in self._tensors
            attended = self._attention(self._norm(f"{path}input_layernorm", x), layer)
            if layer == len(own.windows) - 1:  # The other tokens are needed only for their keys and values.
                x, attended = self._picked(x, "picked states"), self._picked(attended, "picked attention")
            (change,) = self._linear(attended, f"{path}self_attn.", "o_proj")
            self._add(x, change if is_before else self._norm(f"{path}post_attention_layernorm", change))
            normal = self._norm(f"{path}post_attention_layernorm", x) if is_before else x
            gate, up = self._linear(normal, f"{path}mlp.", "gate_proj", "up_proj")
            self._write(Kind.GATE, gate, up)
            (change,) = self._linear(up, f"{path}mlp.", "down_proj")
            self._add(x, self._norm(f"{path}post_feedforward_layernorm", change))
        (self.logits,) = self._linear(self._norm("model.norm", x), "", "lm_head")

    def _attention(self, x: Floats, layer: int) -> Floats:
        path, settings = f"model.layers.{layer}.self_attn.", self._own.attention
        q, k, v = self._linear(x, path, "q_proj", "k_proj", "v_proj")
        q, k = self._norm(f"{path}q_norm", q), self._norm(f"{path}k_norm", k)
        if is_rotated := "no_rope_layers" not in settings or settings["no_rope_layers"][layer]:
            self._write(Kind.ROTATE, q, q)
            self._write(Kind.ROTATE, k, k, is_independent=True)
        self._write(Kind.STORE, k, None, v, layer)
        scale = settings.get("attention_multiplier", self._own.head_size**-0.5)
        output = self._buffer("heads", q.shape[1])
        return self._write(Kind.ATTEND if is_rotated else Kind.ATTEND_UNROTATED, q, output, None, layer, scale)

    def _linear(self, x: Floats, path: str, *names: str) -> list[Floats]:
        """The products of one input with each of these layers."""
        rounded, outputs = self._write(Kind.ROUND, x, self._buffer("rounded", rounded_floats(x.shape[1]))), []
        for name in names:
            matrix = self._matrices[f"{path}{name}.weight"]
            assert matrix.width == x.shape[1]
            outputs.append(self._buffer(name, matrix.num_rows))
            flags = {"is_picked": self._is_picked, "is_independent": name != names[0]}
            self.operations.append(matrix.times(rounded, outputs[-1], **flags))
        for name, output in zip(names, outputs, strict=True):
            if (bias := self._vector(f"{path}{name}.bias")) is not None:
                self._write(Kind.BIAS, output, output, bias)
        return outputs

    def _norm(self, path: str, x: Floats) -> Floats:
        """x itself, if the model has no such norm."""
        if (weights := self._vector(f"{path}.weight")) is None:
            return x
        output = self._buffer(path.rpartition(".")[2], x.shape[1])
        return self._write(Kind.NORM, x, output, weights, len(weights), self._epsilon)

    def _add(self, x: Floats, change: Floats) -> None:
        self._write(Kind.ADD, change, x, number=self._own.attention.get("residual_multiplier", 1))

    def _picked(self, x: Floats, name: str) -> Floats:
        self._is_picked = True
        return self._write(Kind.PICK, x, self._buffer(name, x.shape[1]))

    def _write(self, kind: Kind, x: Floats, y: Any, data: Floats | None = None, *more: Any, **named: Any) -> Floats:
        operation = Operation(kind, x, y, data, x.shape[1], *more, **named)
        self.operations.append(operation._replace(is_picked=self._is_picked))
        return y

    def _vector(self, name: str) -> Floats | None:
        stored = self._tensors.get(name)
        return None if stored is None else np.array(stored.read(0, stored.shape[0]), np.float32)

    def _buffer(self, name: str, width: int) -> Floats:
        """All layers share the buffer of each name and width."""
        if (key := f"{name} {width}") not in self._buffers:
            self._buffers[key] = np.zeros((MAX_TOKENS, width), np.float32)
        return self._buffers[key]

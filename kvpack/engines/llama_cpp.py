"""The layers of a model in llama.cpp, which runs in this process.

llama.cpp has no bias, and one length for all heads. But it can stop at any node of its graph. So it stops after each
layer's attention, and kvpack writes its own result over that node's. llama.cpp's cache holds only one pass.
"""

import ctypes
import functools
import logging
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from kvpack.attention.arrays import Array
from kvpack.engines.array_engine import MAX_ROWS, MAX_TOKENS, attend
from kvpack.engines.identity import Weight
from kvpack.engines.models import FAMILIES
from kvpack.errors import ModelError
from kvpack.format.slots import Floats, Integers
from kvpack.native.program import Pass, threads

# transformers' names for llama.cpp's, outside the layers and within them.
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"}
_INNER |= {f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"}
_INNER |= {f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"}
_INNER |= {f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")}
_TOLERANCE = 0.03  # The error allowed in an attention's output, which llama.cpp sums in float16.
_POINTER, _INT, _SIZE = ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t
_FLOATS = {0: np.float32, 1: np.float16}


class LlamaLayers:
    """Runs on the CPU. Threads may share it, and run one after another."""

    takes_rotations = False

    def __init__(self, path: Path) -> None:
        if not os.path.isfile(path):
            raise ModelError(f"Cannot read {path}: there is no such file. Name a GGUF of the pack's model.")
        self._path, self.folder, self.label = path, path.parent, path.name
        # All passes run in one thread, which is not the main one: Ctrl-C would be lost within a callback.
        self._thread = ThreadPoolExecutor(1, "kvpack-llama.cpp")
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)  # It would print hundreds of lines.
        llama.llama_backend_init()
        options = llama.llama_model_default_params()
        options.n_gpu_layers = 0
        if not (model := llama.llama_model_load_from_file(bytes(path), options)):
            raise ModelError(f"llama.cpp cannot load {path}. Check that it is a whole GGUF file.")
        self._hook = hook = _Hook()
        self._batch, self._context = llama.llama_batch_init(MAX_TOKENS, 0, 1), _context_for(model, hook)
        weakref.finalize(self, _free, model, self._context, self._batch, hook)
        if not self._context:
            raise ModelError(f"llama.cpp cannot run {path}. Check that there is memory for it.")

        vocabulary, self.max_positions = llama.llama_model_get_vocab(model), llama.llama_model_n_ctx_train(model)
        self._vocabulary_size, self._head_size = llama.llama_vocab_n_tokens(vocabulary), 0
        self.stop_ids = {llama.llama_vocab_eos(vocabulary), llama.llama_vocab_eot(vocabulary)} - {-1}
        llama.llama_model_meta_val_str(model, b"general.architecture", kind := ctypes.create_string_buffer(64), 64)
        interleaved = {family.architecture.encode(): family.is_interleaved for family in FAMILIES.values()}
        if kind.value not in interleaved:
            raise ModelError(
                f"{path} has the architecture {kind.value.decode()}, and not the pack's. Use a GGUF of its model."
            )
        self._is_interleaved = interleaved[kind.value]
        self._thread.submit(self._check_hook).result()

    def weights(self) -> dict[str, Weight]:
        file, weights = np.memmap(self._path, mode="r"), {}
        for stored in _stored_tensors(self._path):
            *layer, own, kind = stored.name.split(".")
            name = f"model.layers.{layer[-1]}.{_INNER.get(own)}" if layer else _OUTER.get(own)
            if name is not None:  # Only rope_freqs has no name. The engine's check of the rotation covers it.
                is_mixed = self._is_interleaved and own in ("attn_q", "attn_k")
                sample = functools.partial(_sample, file, stored, self._head_size if is_mixed else 0)
                weights[f"{name}.{kind}"] = Weight(stored.shape, 8 * stored.row_bytes // stored.shape[-1], sample)
        return weights

    def run(self, own: Pass) -> Floats:
        def replace_attention(layer: int, q: Array, k: Array, v: Array, output: Array) -> None:
            if self._is_interleaved:
                q, k = (np.concatenate([each[..., 0::2], each[..., 1::2]], axis=2) for each in (q, k))
            q, k, v = (each.swapaxes(0, 1) for each in (q, k, v))
            output[:] = attend(own, layer, q, k, v, 1.0).swapaxes(0, 1)

        def run_pass() -> Floats:
            self._decode([(row.token_ids, row.position) for row in own.rows], own.picked.tolist(), replace_attention)
            return np.array([self._logits(index) for index in own.picked.tolist()])

        return self._thread.submit(run_pass).result()

    def _decode(self, rows: Sequence[tuple[Sequence[int], int]], picked: Sequence[int], on_attention: Any) -> None:
        """Each row has its tokens, and the position of the first."""
        batch = self._batch
        batch.n_tokens = 0
        for number, (token_ids, position) in enumerate(rows):
            for offset, token in enumerate(token_ids):
                at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[at], batch.pos[at], batch.logits[at] = token, position + offset, at in picked
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, number
        batch.logits[batch.n_tokens - 1] = True  # Without logits, llama.cpp would leave out the last layer.
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        self._hook.begin(on_attention)
        status = llama.llama_decode(self._context, batch)
        self._hook.end()
        if status:
            raise ModelError(f"llama.cpp failed on {self.label}, with the status {status}. Check the free memory.")

    def _logits(self, index: int) -> Floats:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, index), (self._vocabulary_size,)).copy()

    def _check_hook(self) -> None:
        """What kvpack reads from the graph must give llama.cpp's own result, or this version lays it out otherwise."""
        errors = []

        def compare(layer: int, q: Array, k: Array, v: Array, output: Array) -> None:
            self._head_size = q.shape[2]
            for span in (slice(0, 3), slice(3, 6)):
                keys, values = (each[:, span].repeat(len(q) // len(k), axis=0) for each in (k, v))
                logits = np.where(np.tri(3), q[:, span] @ keys.swapaxes(1, 2), -np.inf)
                own = np.exp(logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)) @ values
                errors.append(np.linalg.norm(own - output[:, span]) / np.linalg.norm(own))

        token = self._vocabulary_size // 3
        self._decode([(range(token, token + 3), 5), (range(token + 3, token + 6), 9)], [], compare)
        if not (errors and np.median(errors) <= _TOLERANCE):
            raise ModelError(
                f"kvpack cannot follow the attention of llama-cpp-python {llama.__version__}. Install the version that "
                "the llama-cpp extra names."
            )


class _Hook:
    """llama.cpp calls this for every node: first to ask whether to stop there, and then once it has been computed."""

    def __init__(self) -> None:
        attention, offset, number_at = _operation(b"FLASH_ATTN_EXT"), _Tensor.op.offset, ctypes.c_int.from_address

        def visit(address: int, is_asking: bool, _: object) -> bool:
            return number_at(address + offset).value == attention if is_asking else self._computed(address)

        self.callback = llama.ggml_backend_sched_eval_callback(visit)
        self.begin(None)

    def begin(self, on_attention: Any) -> None:
        self._on_attention, self._layer = on_attention, 0
        self._failure: Exception | None = None

    def end(self) -> None:
        self._on_attention = None
        if self._failure is not None:
            raise self._failure

    def _computed(self, address: int) -> bool:
        """An exception cannot pass through C, so it is kept for the end, and the pass is stopped."""
        try:
            node = _Tensor.from_address(address)
            q, k, v = (source.contents.array() for source in node.src[:3])
            q = np.concatenate(q * np.float32(node.op_params[0]), axis=1)
            k, v = (each[0, :, : q.shape[1]].astype(np.float32) for each in (k, v))
            self._on_attention(self._layer, q, k, v, node.array().reshape(q.shape[1], len(q), -1).swapaxes(0, 1))
            self._layer += 1
        except Exception as error:
            self._failure = error
        return self._failure is None


def _context_for(model: Any, hook: _Hook) -> Any:
    options = llama.llama_context_default_params()
    options.n_ctx = options.n_batch = options.n_ubatch = MAX_TOKENS
    options.n_seq_max, options.kv_unified, options.cb_eval = MAX_ROWS, True, hook.callback
    options.flash_attn_type, options.offload_kqv, options.op_offload = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, False, False
    options.n_threads = options.n_threads_batch = threads()[0]
    return llama.llama_init_from_model(model, options)


def _free(model: Any, context: Any, batch: Any, hook: _Hook) -> None:
    """The hook has to outlive the context that calls it."""
    llama.llama_batch_free(batch)
    if context:
        llama.llama_free(context)
    llama.llama_model_free(model)


def _sample(file: Any, stored: "_Stored", head_size: int, places: Integers) -> Floats:
    """head_size is 0, unless the file has the two halves of each head's rows interleaved."""

    def in_file(index: Integers) -> Integers:
        half, within = head_size // 2, index % max(head_size, 1)
        return index - within + 2 * (within % half) + within // half if head_size else index

    rows, columns = np.divmod(places, stored.shape[-1])
    rows, columns = (in_file(rows), columns) if len(stored.shape) == 2 else (rows, in_file(columns))
    data = np.asarray(file[(stored.start + rows * stored.row_bytes)[:, None] + np.arange(stored.row_bytes)])
    try:
        return gguf.dequantize(data, gguf.GGMLQuantizationType(stored.kind))[np.arange(len(rows)), columns]
    except (NotImplementedError, ValueError) as error:
        raise ModelError(
            f"kvpack cannot check the weights of {stored.name}. Use a GGUF of a usual type, such as Q8_0."
        ) from error


# What follows is the little of ggml's C interface that llama-cpp-python does not bind.


class _Tensor(ctypes.Structure):
    """The start of ggml_tensor, in ggml.h. LlamaLayers checks on loading that it still has this layout."""

    def array(self) -> NDArray[Any]:
        """A view of its numbers, with the axes in NumPy's order. It must be in the host's memory."""
        shape, strides, dtype = self.ne[::-1], self.nb[::-1], np.dtype(_FLOATS[self.type])
        size = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True)) + dtype.itemsize
        return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(self.data)), strides=strides)


_Tensor._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", _POINTER),
    ("ne", _INT * 4),
    ("nb", _SIZE * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_float * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(_Tensor) * 10),
    ("view_src", _POINTER),
    ("view_offs", _SIZE),
    ("data", _POINTER),
]


class _OpenParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.POINTER(_POINTER)))


class _Stored(NamedTuple):
    """A tensor in a GGUF file."""

    name: str
    kind: int
    shape: tuple[int, ...]
    start: int
    row_bytes: int


def _call(name: str, result: Any, *arguments: Any) -> Any:
    """The arguments are ctypes values. libllama links ggml, so its handle finds ggml's functions too."""
    return ctypes.CFUNCTYPE(result, *map(type, arguments))((name, llama.llama_cpp._lib))(*arguments)


def _operation(name: bytes) -> int:
    """The number of one of ggml's operations, which changes from one version to the next."""
    return next(each for each in range(256) if _call("ggml_op_name", ctypes.c_char_p, ctypes.c_int(each)) == name)


def _stored_tensors(path: Path) -> Iterator[_Stored]:
    """The gguf package would first parse the whole vocabulary, which takes seconds."""
    tensors = _POINTER()
    options = _OpenParams(True, ctypes.pointer(tensors))
    file = _POINTER(_call("gguf_init_from_file", _POINTER, ctypes.c_char_p(bytes(path)), options))
    try:
        first = _call("gguf_get_data_offset", _SIZE, file)
        for index in map(_INT, range(_call("gguf_get_n_tensors", _INT, file))):
            name = _call("gguf_get_tensor_name", ctypes.c_char_p, file, index)
            start = first + _call("gguf_get_tensor_offset", _SIZE, file, index)
            own = _call("ggml_get_tensor", ctypes.POINTER(_Tensor), tensors, ctypes.c_char_p(name)).contents
            shape = (own.ne[1], own.ne[0]) if own.ne[1] > 1 else (own.ne[0],)
            yield _Stored(name.decode(errors="replace"), own.type, shape, start, own.nb[1])
    finally:
        _call("gguf_free", None, file)
        _call("ggml_free", None, tensors)

"""The layers of a model in llama.cpp, which runs in this process.

llama.cpp has no bias, and one length for all heads. But it can stop at any node of its graph. So it stops after each
layer's attention, and kvpack writes its own result over that node's. llama.cpp's cache holds only one pass.
"""

import ctypes
import functools
import logging
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from kvpack.attention.arrays import Array
from kvpack.engines.array_engine import MAX_ROWS, MAX_TOKENS, attend
from kvpack.engines.checkpoint import open_checkpoint
from kvpack.engines.identity import Weight
from kvpack.engines.models import FAMILIES, ModelSpec
from kvpack.errors import ModelError
from kvpack.format.slots import Floats
from kvpack.native.program import Pass, threads
from kvpack.progress import Progress, silent

_TOLERANCE = 0.03  # The error allowed in an attention's output, which llama.cpp sums in float16.
_POINTER, _INT, _SIZE = ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t
_FLOATS = {0: np.float32, 1: np.float16}


class LlamaLayers:
    """They run on a GPU if llama.cpp was compiled for one, and attention on the CPU. Threads take turns with them."""

    takes_rotations = False

    def __init__(self, spec: ModelSpec, progress: Progress = silent) -> None:
        checkpoint = open_checkpoint(spec, progress)
        assert checkpoint is not None
        self._checkpoint, self.label = checkpoint, checkpoint.label
        self.folder = path = checkpoint.folder  # For a GGUF, this is its first file.
        if (family := FAMILIES.get(checkpoint.config["model_type"])) is None:
            raise ModelError(f"{self.label} is of another family than the pack's model. Use a GGUF of that model.")
        self._is_interleaved, self.stop_ids = family.is_interleaved, checkpoint.stop_ids
        # All passes run in one thread, which is not the main one: Ctrl-C would be lost within a callback.
        self._thread = ThreadPoolExecutor(1, "kvpack-llama.cpp")
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)  # It would print hundreds of lines.
        llama.llama_backend_init()
        options = llama.llama_model_default_params()
        options.n_gpu_layers = -1 if spec.device != "cpu" and llama.llama_supports_gpu_offload() else 0
        if not (model := llama.llama_model_load_from_file(bytes(path), options)):
            raise ModelError(f"llama.cpp cannot load {path}. Leave out --engine, or try --device cpu.")
        self._hook = hook = _Hook()
        self._batch, self._context = llama.llama_batch_init(MAX_TOKENS, 0, 1), _context_for(model, hook)
        weakref.finalize(self, _free, model, self._context, self._batch, hook)
        if not self._context:
            raise ModelError(f"llama.cpp cannot run {path}. Check that there is memory for it.")

        vocabulary, self.max_positions = llama.llama_model_get_vocab(model), llama.llama_model_n_ctx_train(model)
        self._vocabulary_size = llama.llama_vocab_n_tokens(vocabulary)
        self._thread.submit(self._check_hook).result()

    def weights(self) -> dict[str, Weight]:
        return self._checkpoint.weights()

    def run(self, own: Pass) -> Floats:
        def replace_attention(layer: int, q: Array, k: Array, v: Array, _: Array) -> Array:
            if self._is_interleaved:
                q, k = (np.concatenate([each[..., 0::2], each[..., 1::2]], axis=2) for each in (q, k))
            q, k, v = (each.swapaxes(0, 1) for each in (q, k, v))
            return attend(own, layer, q, k, v, 1.0).swapaxes(0, 1)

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
        """What kvpack reads from the graph must give llama.cpp's own result, and what it writes there must count."""
        errors, logits = [], []

        def compare(layer: int, q: Array, k: Array, v: Array, output: Array) -> Array:
            for span in (slice(0, 3), slice(3, 6)):
                keys, values = (each[:, span].repeat(len(q) // len(k), axis=0) for each in (k, v))
                scores = np.where(np.tri(3), q[:, span] @ keys.swapaxes(1, 2), -np.inf)
                own = np.exp(scores - np.logaddexp.reduce(scores, axis=2, keepdims=True)) @ values
                errors.append(np.linalg.norm(own - output[:, span]) / np.linalg.norm(own))
            return output

        token = self._vocabulary_size // 3
        for on_attention in (compare, lambda *given: -given[-1]):
            self._decode([(range(token, token + 3), 5), (range(token + 3, token + 6), 9)], [], on_attention)
            logits.append(self._logits(-1))
        if not (errors and np.median(errors) <= _TOLERANCE) or np.array_equal(logits[0], logits[1]):
            raise ModelError(
                f"kvpack cannot follow the attention of llama-cpp-python {llama.__version__}. Install the version that "
                "the llama-cpp extra names, or try --device cpu."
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
            q = np.concatenate(node.src[0].contents.read() * np.float32(node.op_params[0]), axis=1)
            k, v = (source.contents.read(q.shape[1])[0].astype(np.float32) for source in node.src[1:3])
            output = node.read().reshape(q.shape[1], len(q), -1).swapaxes(0, 1)
            node.write(self._on_attention(self._layer, q, k, v, output).swapaxes(0, 1))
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


# What follows is the little of ggml's C interface that llama-cpp-python does not bind.


class _Tensor(ctypes.Structure):
    """The start of ggml_tensor, in ggml.h. LlamaLayers checks on loading that it still has this layout."""

    def read(self, num_rows: int | None = None) -> NDArray[Any]:
        """A copy of its numbers from whatever device has them, with the axes in NumPy's order.

        num_rows shortens the last axis but one.
        """
        shape, strides, dtype = self.ne[::-1], self.nb[::-1], np.dtype(_FLOATS[self.type])
        shape[2] = num_rows or shape[2]
        size = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True)) + dtype.itemsize
        memory = np.empty(size, np.uint8)
        _transfer("ggml_backend_tensor_get")(ctypes.addressof(self), memory.ctypes.data, 0, size)
        return np.ndarray(shape, dtype, memory, strides=strides)

    def write(self, numbers: Array) -> None:
        """Replace all the numbers of a tensor that is no view."""
        memory = np.ascontiguousarray(numbers, _FLOATS[self.type])
        _transfer("ggml_backend_tensor_set")(ctypes.addressof(self), memory.ctypes.data, 0, memory.nbytes)


_Tensor._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", _POINTER),
    ("ne", _INT * 4),
    ("nb", _SIZE * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_float * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(_Tensor) * 10),
]


def _function(name: str, result: Any, *parameters: Any) -> Any:
    """libllama links ggml, so its handle finds ggml's functions too."""
    return ctypes.CFUNCTYPE(result, *parameters)((name, llama.llama_cpp._lib))


@functools.cache
def _transfer(name: str) -> Any:
    """It takes a tensor, the host's memory, an offset and a size."""
    return _function(name, None, _POINTER, _POINTER, _SIZE, _SIZE)


def _operation(name: bytes) -> int:
    """The number of one of ggml's operations, which changes from one version to the next."""
    name_of = _function("ggml_op_name", ctypes.c_char_p, ctypes.c_int)
    return next(each for each in range(256) if name_of(each) == name)

"""The little of ggml's C interface that llama-cpp-python does not bind: its tensors, and the table of a GGUF file."""

import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llama_cpp import llama_cpp
from numpy.typing import NDArray

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64
_FLOATS = {0: np.float32, 1: np.float16}


class Tensor(ctypes.Structure):
    """The start of ggml_tensor, in ggml.h. LlamaLayers checks on loading that it still reads true."""

    def array(self) -> NDArray[Any]:
        """A view of its numbers, with the axes in NumPy's order. It must be in the host's memory."""
        shape, strides, dtype = self.ne[::-1], self.nb[::-1], np.dtype(_FLOATS[self.type])
        size = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True)) + dtype.itemsize
        return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(self.data)), strides=strides)


Tensor._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", _POINTER),
    ("ne", _INT * 4),
    ("nb", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_float * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(Tensor) * 10),
    ("view_src", _POINTER),
    ("view_offs", ctypes.c_size_t),
    ("data", _POINTER),
]


class _OpenParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.POINTER(_POINTER)))


class Stored(NamedTuple):
    """A tensor in a GGUF file."""

    name: str
    kind: int
    shape: tuple[int, ...]
    start: int
    row_bytes: int


@functools.cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    """libllama links ggml, so its handle finds ggml's names too."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp._lib))


def operation(name: str) -> int:
    """Its number, which changes from one version of ggml to the next."""
    return next(
        number
        for number in range(256)
        if _function("ggml_op_name", ctypes.c_char_p, ctypes.c_int)(number) == name.encode()
    )


def stored_tensors(path: Path) -> Iterator[Stored]:
    """The gguf package would first parse the whole vocabulary, which takes seconds."""
    tensors = _POINTER()
    file = _function("gguf_init_from_file", _POINTER, ctypes.c_char_p, _OpenParams)(
        bytes(path), _OpenParams(True, ctypes.pointer(tensors))
    )
    try:
        first = _function("gguf_get_data_offset", ctypes.c_size_t, _POINTER)(file)
        for index in range(_function("gguf_get_n_tensors", _INT, _POINTER)(file)):
            name = _function("gguf_get_tensor_name", ctypes.c_char_p, _POINTER, _INT)(file, index)
            start = first + _function("gguf_get_tensor_offset", ctypes.c_size_t, _POINTER, _INT)(file, index)
            own = _function("ggml_get_tensor", ctypes.POINTER(Tensor), _POINTER, ctypes.c_char_p)(
                tensors, name
            ).contents
            shape = (own.ne[1], own.ne[0]) if own.ne[1] > 1 else (own.ne[0],)
            yield Stored(name.decode(errors="replace"), own.type, shape, start, own.nb[1])
    finally:
        _function("gguf_free", None, _POINTER)(file)
        _function("ggml_free", None, _POINTER)(tensors)

"""Decode on a CPU with one call of decode.c for each layer.

For one new token, torch's small operations take longer than the attention itself. The C file is compiled on first
use, and checked against torch. Without a compiler, or if it differs, torch does the work.
"""

import ctypes
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvpack.attention.attention import attend, takes_native_path
from kvpack.attention.paged import PagedAttention, Read, in_8_bits, paginate
from kvpack.attention.slots import Slots
from kvpack.native.compiling import compiled
from kvpack.native.program import SHARPNESS

_HEAD_SIZE_STEP = 32  # The kernel takes two vectors of up to 16 numbers at a time.
_POINTER, _INT, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float


def is_available(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    is_supported = dtype in (torch.float32, torch.bfloat16) and head_size % _HEAD_SIZE_STEP == 0
    return is_supported and takes_native_path(device) and _checked_function() is not None


class NativeAttention:
    """Does what the paged attention does, together with the live tokens. It has no window, cap or gradient."""

    def __init__(self, paged: PagedAttention, group: int, head_size: int, dtype: torch.dtype) -> None:
        self._paged, self._function = paged, _compiled_function()  # The C structs point into the tensors of paged.
        rows, num_results = [np.zeros((0, 9), np.int64)], 0
        for product in paged.products:
            (pages,) = product.members
            if (pages.keys if pages.ranges is None else pages.ranges).dtype != dtype or pages.keys.shape[
                2
            ] != head_size:
                raise ValueError("The pages do not suit the model.")
            numbers, readers = np.arange(len(pages.keys)), product.queries.view(len(pages.keys), -1)
            addresses = [
                0 if each is None else each.data_ptr() + numbers * each.stride(0) * each.itemsize
                for each in (pages.keys, pages.values, pages.ranges, product.bias, readers)
            ]
            first_results = num_results + numbers * readers.shape[1]
            counts = pages.keys.shape[1], readers.shape[1], product.bias.shape[1], first_results
            rows.append(np.stack(np.broadcast_arrays(*addresses, *counts), axis=1))
            num_results += readers.numel()
        self._pages, self._table, weights = np.concatenate(rows), paged.table.contiguous(), paged.log_weights
        pointers = self._pages.ctypes.data, self._table.data_ptr(), 0 if weights is None else weights.ctypes.data
        sizes = len(self._pages), num_results, self._table.shape[1], 1 if weights is None else weights.shape[1]
        shape = len(self._table) // paged.num_heads, paged.num_heads, group, head_size, dtype == torch.bfloat16
        self._layer = (_INT * 12)(*pointers, *sizes, *shape)

    def attend(
        self, query: Tensor, rotated: Tensor | None, keys: Tensor, values: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        """query [B, H × G, 1, D], live keys and values [B, H, T, D] and their mask [B × H, 1, T] -> [B, 1, H × G, D].

        With joined parts, rotated has the queries as each part expects them.
        """
        batch_size, num_heads, num_live, head_size = keys.shape
        stride = keys.stride(1)
        if not keys.stride() == values.stride() == (num_heads * stride, stride, head_size, 1):
            keys, values, stride = keys.contiguous(), values.contiguous(), num_live * head_size
        q = query.float().contiguous()
        own = q if rotated is None else rotated.float().contiguous()
        output = q.new_empty((batch_size, 1, q.shape[1], head_size))
        live = keys.data_ptr(), values.data_ptr(), stride * keys.itemsize, mask.data_ptr(), num_live
        threads = torch.get_num_threads()
        if not self._function(
            self._layer, q.data_ptr(), own.data_ptr(), *live, scale, SHARPNESS, output.data_ptr(), threads
        ):
            raise MemoryError
        return output.to(query.dtype)


@functools.cache
def _compiled_function() -> Any:
    if (library := compiled(Path(__file__).with_name("decode.c"), "-O3", "-fopenmp")) is None:
        return None
    function = library.attend
    function.argtypes = [*[_POINTER] * 5, _INT, _POINTER, _INT, _FLOAT, _FLOAT, _POINTER, ctypes.c_int]
    return function


@functools.cache
def _checked_function() -> Any:
    if _compiled_function() is None:
        return None
    generator, size, cpu = torch.Generator().manual_seed(0), _HEAD_SIZE_STEP, torch.device("cpu")
    keys, values = torch.randn(2, 3, 2, 37, size, generator=generator, dtype=torch.float32)
    query = torch.randn(1, 6, 1, size, generator=generator, dtype=torch.float32)
    plain, other = (paginate(Slots.exact(keys[each], values[each]), 16, query.dtype) for each in (1, 2))
    reads = [Read(plain, -1), Read(in_8_bits(other, query.dtype), -2)]
    paged, q = PagedAttention([reads], 2, cpu, has_own_queries=False), query.view(2, 3, size)
    expected = paged.attend(q, attend(q, keys[0], values[0]))[0]
    mask = q.new_zeros(2, 1, 37)
    actual = NativeAttention(paged, 3, size, q.dtype).attend(query, None, keys[:1], values[:1], mask, 1.0)
    return _compiled_function() if torch.allclose(actual.view_as(expected), expected, atol=1e-4) else None

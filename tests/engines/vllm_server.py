"""`vllm`, where it was installed without its C++. Plain torch stands in for the few kernels that it cannot do without.

Each of vLLM's processes imports this as its main module. A real CPU build keeps its own kernels.
"""

from importlib.util import find_spec

import torch


def slot_mapping(starts, positions, table, cells, size):
    rows = torch.repeat_interleave(starts.diff().long())
    own = positions[: len(rows)]
    cells[: len(rows)] = table[rows, own // size] * size + own % size


def store(key, value, keys, values, cells, *args, **kwargs):
    """As the real kernel does, it lays a block out otherwise than the cache's shape says."""
    kept, size = cells >= 0, keys.shape[2]
    for cache, new in ((keys, key), (values, value)):
        cache[cells[kept] // size, :, cells[kept] % size] = new[kept]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for start, end, length, blocks in zip(query_start_loc, query_start_loc[1:], seq_lens, block_table, strict=False):
        k, v = (each[blocks.long()].transpose(0, 1).flatten(1, 2)[:, :length] for each in (key_cache, value_cache))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(int(length - end + start))
        q = query[start:end].transpose(0, 1)
        own = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[start:end] = own.transpose(0, 1)


if find_spec("vllm._C") is None:
    torch.ops._C.init_cpu_memory_env = torch.ops._C.silu_and_mul = lambda nodes: None  # The second is never called.
    torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
    from vllm import _custom_ops as operations

    operations.cpu_attn_get_scheduler_metadata = lambda **_: None
    operations.cpu_attn_reshape_and_cache, operations.cpu_attention_with_kv_cache = store, attend

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()

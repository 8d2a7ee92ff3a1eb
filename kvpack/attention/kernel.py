"""Attention over pages and live tokens on a GPU, in Triton. fused.py makes its tables and launches it.

`attend` gives each program a tile of queries, one head, and a share of the slots or live tokens that they all read. It
reads those where they lie, by their addresses. `merge` then weighs each query's results by their log-sum-exps.

A query is numbered by its reader, then its token, then its place in the head's group. A reader is one row of the batch
with one of its runs, where run 0 is the row's live tokens.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton takes an annotation as an order to convert, so only the constants have one.

import triton
import triton.language as tl

from kvpack.attention import arrays
from kvpack.native import program

NEVER, SHARPNESS = tl.constexpr(arrays.NEVER), tl.constexpr(program.SHARPNESS)


@triton.jit
def _pointer(address, dtype: tl.constexpr):
    """torch aligns every tensor. Told so, the compiler loads 16 bytes at a time."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit
def _share(count, num_splits, width: tl.constexpr):
    """Where this program's share of so many slots or tokens starts and ends."""
    size = tl.cdiv(tl.cdiv(count, width), num_splits) * width
    return tl.program_id(2) * size, tl.minimum(tl.program_id(2) * size + size, count)


@triton.jit
def _add(logits, v, peak, total, output):
    """One step of a running softmax. logits [Q, S], v [S, D]."""
    higher = tl.maximum(peak, tl.max(logits, 1))
    weights, fading = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
    output = tl.dot(weights.to(v.dtype), v, output * fading[:, None], input_precision="ieee")
    return higher, total * fading + tl.sum(weights, 1), output


@triton.jit
def _attend_slots(
    q, source, first, last, gains, num_gains, scale, peak, total, output,
    size: tl.constexpr, width: tl.constexpr, is_coded: tl.constexpr,
):  # fmt: skip
    stored: tl.constexpr = tl.uint8 if is_coded else q.dtype
    keys, values = _pointer(tl.load(source), stored), _pointer(tl.load(source + 1), stored)
    bias, origins = _pointer(tl.load(source + 2), tl.float32), _pointer(tl.load(source + 3), tl.int32)
    ranges, page_size = _pointer(tl.load(source + 4), q.dtype), tl.load(source + 5).to(tl.int32)
    d, has_gains = tl.arange(0, q.shape[1])[None, :], tl.max(num_gains) > 0
    for start in range(first, last, width):
        slots = tl.multiple_of(start, width) + tl.arange(0, width)
        k = tl.load(keys + slots[:, None] * size + d, d < size, 0)
        v = tl.load(values + slots[:, None] * size + d, d < size, 0)
        if is_coded:
            own = ranges + start // page_size * 4 * size + d
            k = tl.load(own, d < size, 0) + k.to(tl.float32) * tl.load(own + size, d < size, 0)
            v = tl.load(own + 2 * size, d < size, 0) + v.to(tl.float32) * tl.load(own + 3 * size, d < size, 0)
        logits = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale + tl.load(bias + slots)[None, :]
        if has_gains:
            at = tl.load(origins + slots)[None, :]
            logits += tl.load(gains[:, None] + at, at < num_gains[:, None], 0.0)
        peak, total, output = _add(logits, v.to(q.dtype), peak, total, output)
    return peak, total, output


@triton.jit(do_not_specialize=["num_new", "num_live", "block_size", "num_runs", "is_rotated"])
def attend(
    queries, row_stride, query_stride, token_stride,
    keys, values, block_stride, head_stride, cell_stride, cells, num_live, block_size,
    tiles, readers, sources, cos, sin, partners, is_rotated,
    outputs, lses, num_new, num_runs, scale,
    group: tl.constexpr, size: tl.constexpr, padded: tl.constexpr, height: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    """The grid is [tiles, H, splits]. Writes outputs [B, N, H × G, runs, splits, D], and lses without the last axis."""
    tile, head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    num_heads, num_splits = tl.num_programs(1), tl.num_programs(2)
    number, end = tl.load(tile), tl.load(tile + 2).to(tl.int32)
    index = tl.load(tile + 1).to(tl.int32) + tl.arange(0, height)
    is_query, index = index < end, tl.minimum(index, end - 1)
    reader, token = readers + 4 * (index // (num_new * group)), index // group % num_new
    row, run, query_head = tl.load(reader), tl.load(reader + 1), head * group + index % group
    d = tl.arange(0, padded)[None, :]
    query = queries + (row * row_stride + query_head * query_stride + token * token_stride)[:, None]
    q = tl.load(query + d, d < size, 0)

    peak, total = tl.full([height], NEVER, tl.float32), tl.zeros([height], tl.float32)
    output = tl.zeros([height, padded], tl.float32)
    if number < 0:
        own_cells, last_seen = cells + tl.max(row) * num_live, num_live - num_new + token
        first, last = _share(tl.max(last_seen) + 1, num_splits, width)
        for start in range(first, last, width):
            places = start + tl.arange(0, width)
            cell = tl.load(own_cells + places, places < last, -1)
            at = (cell // block_size * block_stride + cell % block_size * cell_stride)[:, None]
            at += head.to(tl.int64) * head_stride + d
            is_held = (cell >= 0)[:, None] & (d < size)
            logits = tl.dot(q, tl.trans(tl.load(keys + at, is_held, 0)), input_precision="ieee") * scale
            logits = tl.where((cell >= 0)[None, :] & (places[None, :] <= last_seen[:, None]), logits, NEVER)
            peak, total, output = _add(logits, tl.load(values + at, is_held, 0), peak, total, output)
    else:
        source = sources + number * (7 + num_heads)
        offset = tl.load(source + 6 + head).to(tl.int32)
        first, last = _share(tl.load(source + 7 + head).to(tl.int32) - offset, num_splits, width)
        first, last = offset + first, offset + last
        if is_rotated:
            turn = (((row * (num_runs - 1) + run - 1) * group * num_new + token) * size)[:, None] + d
            others = tl.load(query + tl.load(partners + d, d < size, 0), d < size, 0)
            q = (q * tl.load(cos + turn, d < size, 0) + others * tl.load(sin + turn, d < size, 0)).to(q.dtype)
        gains, num_gains = tl.load(reader + 2).to(tl.pointer_type(tl.float32)), tl.load(reader + 3).to(tl.int32)
        if tl.load(source + 4) != 0:
            peak, total, output = _attend_slots(
                q, source, first, last, gains, num_gains, scale, peak, total, output, size, width, True
            )
        else:
            peak, total, output = _attend_slots(
                q, source, first, last, gains, num_gains, scale, peak, total, output, size, width, False
            )

    result = (((row * num_new + token) * num_heads * group + query_head) * num_runs + run) * num_splits
    result += tl.program_id(2)
    total = tl.maximum(total, 1.0)  # It is below that only where there was nothing to read.
    tl.store(lses + result, peak + tl.log(total), is_query)
    has_mass = is_query & (peak > NEVER / 2)
    tl.store(outputs + result[:, None] * size + d, output / total[:, None], has_mass[:, None] & (d < size))


@triton.jit
def _log_sum_exp(x):
    """[Q, splits] -> [Q]."""
    peak = tl.max(x, 1)
    return peak + tl.log(tl.sum(tl.exp(x - peak[:, None]), 1))


@triton.jit
def _log_add_exp(a, b):
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))


@triton.jit(do_not_specialize=["num_queries", "row_queries", "num_runs"])
def merge(
    outputs, lses, counts, log_weights, merged, merged_lses, num_queries, row_queries, num_runs,
    size: tl.constexpr, padded: tl.constexpr, height: tl.constexpr, num_splits: tl.constexpr,
):  # fmt: skip
    """Each program takes `height` queries. counts [B] has each row's runs. log_weights [B, runs] is NaN if unjoined."""
    query = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    is_query, row, d = query < num_queries, query // row_queries, tl.arange(0, padded)
    count, own_weights = tl.load(counts + row, is_query, 0), log_weights + row * num_runs
    results = (query * num_runs * num_splits)[:, None] + tl.arange(0, num_splits)[None, :]

    powers = tl.full([height], SHARPNESS * NEVER, tl.float32)  # Joined parts have the power mean of their masses.
    for run in range(1, num_runs):
        mass = _log_sum_exp(tl.load(lses + results + run * num_splits, (run < count)[:, None], NEVER))
        log_weight = tl.load(own_weights + run, is_query, 0.0)
        powers = tl.where(log_weight == log_weight, _log_add_exp(powers, log_weight + SHARPNESS * mass), powers)

    lse, output = tl.full([height], NEVER, tl.float32), tl.zeros([height, padded], tl.float32)
    for run in range(num_runs):
        logits = tl.load(lses + results + run * num_splits, (run < count)[:, None], NEVER)
        own = outputs + (results + run * num_splits)[:, :, None] * size + d[None, None, :]
        states = tl.load(own, (logits > NEVER / 2)[:, :, None] & (d < size)[None, None, :], 0.0)
        mass, log_weight = _log_sum_exp(logits), tl.load(own_weights + run, is_query, 0.0)
        factor = tl.where(log_weight == log_weight, log_weight + (SHARPNESS - 1) * (mass - powers / SHARPNESS), 0.0)
        larger = _log_add_exp(lse, mass + factor)
        weights = tl.exp(logits + (factor - larger)[:, None])
        output, lse = output * tl.exp(lse - larger)[:, None] + tl.sum(weights[:, :, None] * states, 1), larger
    tl.store(merged + query[:, None] * size + d[None, :], output, is_query[:, None] & (d < size)[None, :])
    tl.store(merged_lses + query, lse, is_query)

"""The GPU's kernel in Triton's interpreter, which has no bfloat16. That is only compiled."""

import inspect
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import kvpack
from kvpack.attention import fused, reference
from kvpack.attention.arrays import Partial
from kvpack.attention.attention import merge, rotate
from kvpack.attention.fused import FusedAttention, PlainRun, Turns
from kvpack.attention.paged import in_8_bits, paginate
from kvpack.attention.slots import Slots
from kvpack.engines.transformers.replaying import captured, greedy_step
from tests.tiny import QUESTIONS, TEXT, cache_of, tiny_model, tiny_tokenizer

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
CPU, BLOCK = torch.device("cpu"), 8


@pytest.fixture
def launches(monkeypatch):
    """The kernel is chosen without its check, and these are its launches."""
    seen, launch = [], fused.launch
    monkeypatch.setenv("KVPACK_KERNELS", "triton")
    monkeypatch.setattr(fused, "_passes_check", lambda *_: True)
    monkeypatch.setattr(fused, "launch", lambda *own, **more: seen.append(own[0]) or launch(*own, **more))
    return seen


@settings(max_examples=14, phases=[Phase.generate])  # Shrinking would take the interpreter an hour.
@given(
    counts=st.lists(st.lists(st.sampled_from([1, 5, 64, 150]), min_size=2, max_size=2), min_size=3, max_size=3),
    rows=st.lists(st.dictionaries(st.integers(0, 2), st.none() | st.floats(0.01, 1)), min_size=1, max_size=3),
    shape=st.sampled_from([(1, 1), (3, 1), (1, 3), (2, 5)]),
    num_earlier=st.sampled_from([0, 3, 40]),
    size=st.sampled_from([16, 24]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    is_rotated=st.booleans(),
)
def test_it_equals_the_reference_for_any_batch(counts, rows, shape, num_earlier, size, dtype, is_rotated):
    generator, (group, num_new) = torch.Generator().manual_seed(0), shape

    def random(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    def as_stored(slots, is_coded):
        """The pages, and the slots that they decode to."""
        pages = paginate(slots, 64, dtype)
        if not is_coded:
            return [pages], slots
        pages = in_8_bits(pages, dtype)
        lows, steps = pages.ranges[:, 0::2, None].float(), pages.ranges[:, 1::2, None].float()
        states = (lows + torch.stack([pages.keys, pages.values], 1) * steps).transpose(0, 1)
        return [pages], Slots(*states[:, pages.bias[:, 0] > -1e9].to(dtype), slots.bias, slots.origins, slots.offsets)

    packs = []
    for number, own in enumerate(counts):
        total, offsets = sum(own), torch.tensor([0, *own]).cumsum(0)
        packs.append(
            as_stored(Slots(*random(2, total, size), random(total).float(), torch.arange(total), offsets), number)
        )
    num_live, width = num_earlier + num_new, max(1, *map(len, rows))
    query, blocks = random(len(rows), num_new, 2 * group, size).transpose(1, 2), random(20, BLOCK, 2, 2 * size)
    keys, values = blocks.transpose(1, 2).chunk(2, dim=3)
    cells = torch.randperm(20 * BLOCK, generator=generator)[: len(rows) * num_live].view(len(rows), -1)
    cells[0, : num_earlier // 2] = -1
    gains = [random(300).float() if number != 1 else None for number in range(len(rows))]
    angles = is_rotated * random(len(rows), width, 1, num_new, size).float().repeat(1, 1, 1, group, 1)
    turns = Turns(angles.cos(), angles.sin(), torch.arange(size).roll(size // 2))
    runs = [
        [PlainRun(packs[pack][0], weight and math.log(weight), own) for pack, weight in row.items()]
        for row, own in zip(rows, gains, strict=True)
    ]
    actual = FusedAttention(runs, CPU).attend(0, query, keys, values, cells, 0.5, turns if is_rotated else None)

    for number, (row, own) in enumerate(zip(rows, cells, strict=True)):
        q, own = 0.5 * query[number].reshape(2, -1, size).float(), own[own >= 0]
        mask = torch.full((num_new, len(own)), -math.inf).triu(len(own) - num_new + 1).repeat(group, 1)
        live = (each[own // BLOCK, :, own % BLOCK].transpose(0, 1) for each in (keys, values))
        expected = reference.stack([reference.attend_head(*each, mask) for each in zip(q, *live, strict=True)])
        joined = {}
        for run, (pack, weight) in enumerate(row.items()):
            slots, turned = packs[pack][1], rotate(q, turns.cos[number, run], turns.sin[number, run], turns.partners)
            bias = slots.bias if gains[number] is None else slots.bias + gains[number][slots.origins]
            result = reference.attend_slots(turned, Slots(slots.keys, slots.values, bias, slots.origins, slots.offsets))
            if weight is None:
                expected = merge(expected, result)
            else:
                joined[pack] = result
        if joined:
            expected = merge(expected, reference.blend(list(joined.values()), [row[pack] for pack in joined]))
        found = Partial(
            *(each[number].transpose(0, 1).reshape_as(like) for each, like in zip(actual, expected, strict=True))
        )
        tolerance = 1e-4 if dtype == torch.float32 else 2e-2
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_focused_answers_over_joined_packs_are_those_of_torch(family, request):
    model, tokenizer = tiny_model(family), tiny_tokenizer(template=None)
    packs = [kvpack.build(model, tokenizer, text, effort="fast") for text in (TEXT, "The captain sleeps.")]
    session = kvpack.Session(kvpack.compose(packs), model, tokenizer)

    @torch.no_grad()
    def logits():
        inputs = session.prepare(["Captain?", "Ticket?!!"], focus=True)
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(**inputs, **options).logits)

    assert any(run.gains is not None for run in cache_of(session.prepare("Captain?", focus=True)).contexts[0].runs)
    expected, launches = logits(), request.getfixturevalue("launches")
    torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=0)
    assert launches == ["attend", "merge"] * 2 * (2 if family == "llama" else 1)  # Sliding layers are left to torch.


def test_a_kernel_is_checked_once_and_left_out_if_it_is_wrong_or_fails(monkeypatch, caplog):
    monkeypatch.setenv("KVPACK_KERNELS", "triton")
    launch, calls = fused.launch, []

    def without_scale(name, grid, *arguments, **constants):
        calls.append(name)
        launch(name, grid, *(1.0 if isinstance(each, float) else each for each in arguments), **constants)

    fused._passes_check.cache_clear()
    assert fused.is_available(CPU, torch.float32, 16, 16) and not caplog.text
    monkeypatch.setattr(fused, "launch", without_scale)
    assert fused.is_available(CPU, torch.float32, 16, 16) and not calls
    assert not fused.is_available(CPU, torch.float16, 16, 16) and "off torch's result" in caplog.text
    monkeypatch.setattr(fused, "launch", lambda *_, **__: 1 / 0)
    assert not fused.is_available(CPU, torch.float32, 2, 16) and "ZeroDivisionError" in caplog.text
    fused._passes_check.cache_clear()


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats operations on the memory and the numbers that they had, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert all(isinstance(each, torch.Tensor) for each in tree_leaves(result)), f"{function} reads from the device"
        if not (function.is_view or "empty" in str(function)):
            self.calls.append(lambda: tree_map(torch.Tensor.copy_, result, function(*args, **(kwargs or {}))))
        return result


@torch.no_grad()
def test_a_captured_step_goes_on_with_the_answer(pack, model, tokenizer, monkeypatch, request):
    model.generation_config.eos_token_id = None
    session, tape = kvpack.Session(pack, model, tokenizer), Tape()
    inputs = session.prepare(QUESTIONS[:2], focus=True)
    expected = model.generate(**session.prepare(QUESTIONS[:2], focus=True), max_new_tokens=7)[:, -4:]
    tokens = model(**inputs).logits[:, -1:].argmax(dim=-1)
    request.getfixturevalue("launches")
    step, launch = captured(greedy_step(model, cache_of(inputs), tokens, 4), CPU), fused.launch
    before, fixed = tokens.clone(), inspect.getclosurevars(step).nonlocals["fixed"]
    monkeypatch.setattr(fused, "launch", lambda *own, **more: tape.calls.append(lambda: launch(*own, **more)))
    with tape:  # Unlike a capture, this runs the operations, but not the kernel. Its step is taken back.
        step()
    tokens.copy_(before)
    fixed._last.sub_(1)
    written = [[call() for call in tape.calls] and tokens.clone() for _ in range(4)]
    assert torch.equal(torch.cat(written, dim=1), expected)


def test_it_compiles_for_ampere_and_hopper_and_fits_their_cores():
    script = Path(__file__).parents[2] / "benchmarks/kernel.py"
    table = subprocess.check_output([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if "sm_" in line]
    assert [row[1] for row in rows] == ["sm_80", "sm_90"] * 3
    assert all(int(spilled) <= 256 and int(shared) <= 99 * 1024 for *_, spilled, shared in rows)

import math
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvpack
from kvpack.attention import native
from kvpack.attention.arrays import NEVER
from kvpack.attention.attention import attend
from kvpack.attention.paged import PagedAttention, Read, paginate
from kvpack.attention.slots import Slots
from kvpack.native import compiling
from tests.tiny import QUESTIONS, TEXT, tiny_model

pytestmark = pytest.mark.skipif(shutil.which("cc") is None, reason="It needs a C compiler.")
CPU = torch.device("cpu")


@pytest.fixture
def recompiled():
    def forget():
        for each in (compiling.compiled, native._compiled_function, native._checked_function):
            each.cache_clear()

    yield forget()
    forget()


@given(
    counts=st.lists(st.lists(st.integers(0, 40), min_size=2, max_size=2), min_size=3, max_size=3),
    rows=st.lists(st.dictionaries(st.integers(0, 2), st.none() | st.floats(0.01, 1)), min_size=1, max_size=7),
    group=st.integers(1, 5),
    num_live=st.integers(1, 19),
    size=st.sampled_from([32, 96]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_it_equals_torch_for_any_batch(counts, rows, group, num_live, size, dtype):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    def pages_of(own):
        total, offsets = sum(own), torch.tensor([0, *own]).cumsum(0)
        return paginate(Slots(*random(2, total, size), random(total).float(), torch.arange(total), offsets), 16, dtype)

    packs, query = list(map(pages_of, counts)), random(len(rows), 2 * group, 1, size)
    keys, values = random(2, len(rows), 2, 25, size)[..., 3 : 3 + num_live, :]
    mask = torch.where(torch.arange(num_live) < num_live // 3, NEVER, 0.0).repeat(2 * len(rows), 1, 1)
    gains = [random(80).float() if number % 2 else None for number in range(len(rows))]
    reads = [
        [Read(packs[pack], weight and math.log(weight), own) for pack, weight in row.items()]
        for row, own in zip(rows, gains, strict=True)
    ]
    paged, q = PagedAttention(reads, 2, CPU, False), query.view(-1, group, size).float()
    expected = paged.attend(q, attend(q, keys.flatten(0, 1), values.flatten(0, 1), mask, scale=0.9), scale=0.9)[0]
    actual = native.NativeAttention(paged, group, size, dtype).attend(query, None, keys, values, mask, 0.9)
    torch.testing.assert_close(actual.view_as(expected), expected.to(dtype), atol=1e-4, rtol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_answers_over_joined_packs_are_those_of_torch(family, tokenizer, monkeypatch):
    model, calls, own = tiny_model(family, head_dim=32), [], native.NativeAttention.attend
    packs = kvpack.compose(
        [kvpack.build(model, tokenizer, text, effort="fast") for text in (TEXT, "The captain sleeps.")]
    )
    monkeypatch.setattr(native.NativeAttention, "attend", lambda *arguments: calls.append(1) or own(*arguments))
    answers = []
    for kernels in ("auto", "torch"):
        monkeypatch.setenv("KVPACK_KERNELS", kernels)
        calls.clear()
        generated = model.generate(
            **kvpack.Session(packs, model, tokenizer).prepare(QUESTIONS), max_new_tokens=12, num_beams=2
        )
        answers.append(
            (kvpack.Session(packs, model, tokenizer).ask_many(QUESTIONS, max_new_tokens=40), generated.tolist())
        )
        assert bool(calls) == (kernels == "auto")
    assert answers[0] == answers[1]


def test_without_a_compiler_torch_does_the_work(recompiled, monkeypatch):
    monkeypatch.setattr(compiling, "_compilers", lambda: [["no-such-compiler"]])
    assert not native.is_available(CPU, torch.float32, 64)


def test_a_kernel_that_computes_wrongly_is_not_used(recompiled, monkeypatch):
    monkeypatch.setenv("KVPACK_CFLAGS", "-Dlogf=log2f")
    assert native._compiled_function() is not None and not native.is_available(CPU, torch.float32, 64)

"""Reading takes memory in proportion to the tokens, and gives what a single pass gives."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kvpack
from kvpack.engines.transformers import prefill, step
from kvpack.engines.transformers.engine import TransformersEngine
from kvpack.engines.transformers.hooks import inputs_for
from kvpack.evaluation.rag import answer_prompts
from tests.engines import test_hybrids
from tests.engines.test_families import VARIANTS, longrope_model, make
from tests.tiny import FAMILIES, TEXT, tiny_model

pytestmark = pytest.mark.slow

NEWEST = [pytest.param(family, marks=test_hybrids.needs_newest) for family in test_hybrids.ALL]
LONG = {"max_position_embeddings": 8192}


class Largest(TorchDispatchMode):
    """Notes the bytes of the largest tensor that is made."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        results = result if isinstance(result, list | tuple) else [result]
        sizes = [each.untyped_storage().nbytes() for each in results if isinstance(each, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


@torch.no_grad()
def growth(read):
    """How much larger the largest tensor gets for twice the tokens: 2 if it is linear, and 4 if it is quadratic."""
    sizes = []
    for count in (1024, 2048):
        with Largest() as largest:
            read(tokens(count))
        sizes.append(largest.size)
    return sizes[1] / sizes[0]


def tokens(count):
    return torch.randint(4, 250, (count,), generator=torch.Generator().manual_seed(count)).tolist()


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "gemma3_text"])
def test_a_prefill_takes_linear_memory(family):
    model = tiny_model(family, **LONG)
    assert growth(lambda ids: prefill.prefill(model, ids)) < 2.2


@test_hybrids.needs_newest
@pytest.mark.parametrize("family", ["granitemoehybrid", "jamba"])
def test_a_hybrids_prefill_takes_linear_memory_with_eager_attention(family):
    model = tiny_model(family, **test_hybrids.HYBRIDS[family], **LONG, attn_implementation="eager")
    assert growth(lambda ids: prefill.prefill(model, ids)) < 2.2


@pytest.mark.parametrize("family", ["gpt_oss", "olmo"])
def test_a_long_question_takes_linear_memory(family, tokenizer, monkeypatch):
    monkeypatch.setattr(step, "TILE_ELEMENTS", 1 << 18)
    model = tiny_model(family, **LONG, attn_implementation="eager")
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1)
    assert growth(lambda ids: model(**kvpack.Session(pack, model, tokenizer).prepare("x" * len(ids)))) < 2.2
    assert growth(lambda ids: kvpack.Session(pack, model, tokenizer).ask("x" * len(ids), max_new_tokens=1)) < 2.4


def test_ordinary_rag_takes_linear_memory(tokenizer):
    engine = TransformersEngine(tiny_model("gemma2", **LONG), tokenizer)
    assert growth(lambda ids: answer_prompts(engine, [ids], 1)) < 2.2


@torch.no_grad()
def assert_continues_as_the_stock_model(model, stock, ids):
    reports = []
    full = prefill.prefill(model, ids[:-5], reports.append)
    logits = model(**inputs_for(model, full.context(), [ids[-5:]])).logits
    torch.testing.assert_close(logits, stock(torch.tensor([ids])).logits[:, -5:], atol=3e-4, rtol=0)
    assert reports == sorted(reports) and set(reports) == set(range(full.architecture.num_layers))


@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS, *NEWEST])
def test_several_passes_give_the_stock_logits(family, monkeypatch):
    monkeypatch.setattr(prefill, "_FUSED_READ_TOKENS", 0)
    monkeypatch.setattr(prefill, "_READ_TOKENS", 19)  # Less than a window, and the last pass has one token.
    own = test_hybrids.make if family in test_hybrids.ALL else make
    assert_continues_as_the_stock_model(own(family), own(family), tokens(4 * 19 + 1 + 5))


@pytest.mark.parametrize("count", [590, 606, 1400])
def test_every_pass_takes_the_longrope_factors_of_the_whole_prompt(count):
    assert_continues_as_the_stock_model(longrope_model(), longrope_model(), tokens(count))


@pytest.mark.parametrize("make_model", [longrope_model, lambda: tiny_model("gpt_oss", **LONG)], ids=["phi3", "gpt_oss"])
@pytest.mark.parametrize("count", [550, 1300])
def test_ordinary_rag_answers_as_after_a_single_pass(make_model, count, tokenizer):
    prompts, stock = [tokens(count), tokens(count - 30)], make_model()
    expected = [stock.generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :].tolist() for ids in prompts]
    assert answer_prompts(TransformersEngine(make_model(), tokenizer), prompts, 4) == expected

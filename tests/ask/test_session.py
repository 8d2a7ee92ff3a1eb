from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kvpack
from kvpack.ask.parts import CachedSlots
from kvpack.engines.engine import Plan, Segment
from kvpack.engines.transformers.engine import TransformersEngine
from kvpack.engines.transformers.step import Step
from tests.tiny import QUESTIONS, TEXT, next_logits, tiny_model

WORDS = ("anchor", "barrel", "compass")
SHORT = {"max_new_tokens": 6}


def talkative():
    """It never ends an answer by itself, and writes only ASCII."""
    model = tiny_model()
    model.lm_head.weight.data[:4] = model.lm_head.weight.data[98:] = 0
    return model


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    for count, word in enumerate(WORDS, 2):
        text = f"The {word} is on deck {count}. " * count
        kvpack.build(talkative(), tokenizer, text, name=word, effort="fast").save(folder / f"{word}.safetensors")
    return folder


@pytest.fixture
def session(folder, tokenizer):
    return kvpack.Session(kvpack.Library(folder), talkative(), tokenizer)


def count_passes(model):
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    return passes


def test_it_loads_the_documents_own_model_and_shares_it(run, pack, monkeypatch):
    run("build", "doc.txt")
    monkeypatch.delenv("KVPACK_MODEL")
    session = kvpack.Session(kvpack.load("doc.txt.safetensors"), dtype="float32")
    other = session.with_documents(pack)
    assert other.model is session.model and session.ask("Why?", **SHORT).sources[0].path == Path("doc.txt.safetensors")
    assert other.ask("Why?", **SHORT) == kvpack.Session(pack, session.model, session.tokenizer).ask("Why?", **SHORT)
    for arguments in (["doc.txt.safetensors"], [pack, session.model], [pack, None, session.tokenizer]):
        with pytest.raises(kvpack.OptionError):
            kvpack.Session(*arguments)


@pytest.mark.parametrize(
    "options", [{"top_k": 2}, {"quote": True}, {"exact": True}, {"all_parts": True}, {"focus": False}]
)
def test_every_option_gives_one_answer_in_every_way_of_asking(session, options, monkeypatch):
    model = session.model
    monkeypatch.setattr("kvpack.ask.planning.NOTE_TOKENS", 4)
    question = "Which deck has the barrel?"
    answer = session.ask(question, **options, **SHORT)
    assert answer != session.ask(question, **SHORT)
    assert "".join(session.stream(question, **options, **SHORT)) == answer.text
    assert session.ask_many(["The anchor?", question], **options, **SHORT)[1] == answer
    assert (
        tuple(model.generate(**session.prepare(question, **{"focus": True} | options), **SHORT)[0, -6:].tolist())
        == answer.token_ids
    )
    chat = session.chat(**options)
    assert chat.ask(question, **SHORT) == session.chat().ask(question, **options, **SHORT) == answer
    assert chat.ask("And the anchor?", **SHORT).sources and chat.messages[0]["content"] == question


@pytest.mark.parametrize(("max_memory", "num_passes"), [(None, 6), (1, 18)])
def test_questions_about_different_documents_share_their_passes_as_memory_allows(
    folder, tokenizer, kernels, max_memory, num_passes
):
    model = talkative()
    session = kvpack.Session(kvpack.Library(folder, max_memory=max_memory), model, tokenizer)
    questions = [f"{form} the {word}?" for form in ("Where is", "Who has") for word in WORDS]
    alone, passes = [session.ask(question, **SHORT) for question in questions], count_passes(model)
    assert session.ask_many(questions, **SHORT) == alone and len(passes) == num_passes


@torch.no_grad()
def test_a_plan_can_join_slots_with_text(exact, model, tokenizer):
    engine, other = (
        TransformersEngine(model, tokenizer),
        kvpack.build(model, tokenizer, "Dogs ride below.", ratio=1, bits=32),
    )
    turn = tuple(kvpack.Session(exact, model, tokenizer).prepare("Why?")["input_ids"][0].tolist())
    seconds = (CachedSlots(other.parts[0]), tuple(other.parts[0].token_ids))
    plans = [
        Plan(tuple(exact.prefix_ids), (Segment(CachedSlots(exact.parts[0])), Segment(each, 0.5)), turn)
        for each in seconds
    ]
    slots, text = model(**engine.inputs(plans)).logits[:, -1]
    torch.testing.assert_close(text, slots, atol=1e-4, rtol=0)
    assert (text - next_logits(exact, model, tokenizer, "Why?")).norm() > 0.1


def test_a_model_in_training_mode_answers_without_dropout_and_stays_in_that_mode(tokenizer):
    model = tiny_model("gpt2", resid_pdrop=0.5, embd_pdrop=0.5)
    session = kvpack.Session(kvpack.build(model, tokenizer, TEXT, effort="fast"), model, tokenizer)
    ways = [
        lambda: session.ask("Why?", **SHORT),
        lambda: session.ask("Why?", exact=True, **SHORT),
        lambda: [session.chat().ask(question, **SHORT) for question in QUESTIONS[:2]],
        lambda: model.generate(**session.prepare("Why?"), **SHORT).tolist(),
    ]
    expected = [way() for way in ways]
    model.train()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda way: way(), ways * 2)) == expected * 2
    assert all(module.training for module in model.modules())


def test_a_long_turn_is_attended_to_in_tiles(session, kernels, monkeypatch):
    def logits():
        inputs = session.prepare(["The anchor? " * 9, "The barrel?"], top_k=2)
        return session.model(**inputs).logits[inputs["attention_mask"].bool()]

    whole, mask, sizes = logits(), Step._mask, []
    monkeypatch.setattr("kvpack.engines.transformers.step.TILE_ELEMENTS", 20_000)
    monkeypatch.setattr(Step, "_mask", lambda *arguments: sizes.append(mask(*arguments).numel()) or mask(*arguments))
    torch.testing.assert_close(logits(), whole, atol=1e-4, rtol=0)
    assert len(sizes) > 4 and max(sizes) <= 20_000


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.names.append(str(function))
        return function(*args, **(kwargs or {}))


def operations_of_a_step(answer):
    counts = []
    for length in (3, 3, 4):
        with Operations() as seen:
            answer(length)
        counts.append(Counter(seen.names))
    return counts[2] - counts[1]


def test_a_step_on_the_gpus_path_takes_as_many_operations_for_any_heads_parts_and_batch(tokenizer, monkeypatch):
    monkeypatch.setenv("KVPACK_KERNELS", "gpu")
    counts = []
    for num_heads, num_parts, num_rows in [(2, 2, 2), (4, 3, 6)]:
        model = tiny_model(num_attention_heads=8, num_key_value_heads=num_heads, eos_token_id=None)
        packs = [kvpack.build(model, tokenizer, f"The {word}. {TEXT}", ratio=1) for word in WORDS[:num_parts]]
        session = kvpack.Session(kvpack.compose(packs), model, tokenizer)
        questions = [f"The {word} of the ferry{'?' * size}" for size, word in enumerate(WORDS[:num_parts])] * (
            num_rows // num_parts
        )
        inputs = session.prepare
        counts.append(operations_of_a_step(lambda n: model.generate(**inputs(questions, top_k=2), max_new_tokens=n)))  # noqa: B023
    assert counts[0] == counts[1] and counts[0].total() > 50


def test_a_step_reads_nothing_back_but_its_tokens(session, monkeypatch):
    monkeypatch.setenv("KVPACK_KERNELS", "gpu")
    stream, reads = session.stream("Which deck?", top_k=3, temperature=0.7, top_p=0.9, seed=0), []
    next(stream)
    for name in ("tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__"):
        own = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, own=own: reads.append(self.shape) or own(self))
    passes = count_passes(session.model)
    for _ in range(5):
        next(stream)
    assert reads == [(1,)] * len(passes)


@torch.no_grad()
def test_a_lossless_pack_in_bfloat16_is_as_close_to_float32_as_the_stock_model_is(tokenizer, kernels):
    """Keys and queries share a large part, as in Qwen2, so the logits are too large for bfloat16."""
    model = tiny_model("qwen2", use_sliding_window=False, sliding_window=None, layer_types=None)
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.view(-1, 8)[:, 3] = layer.self_attn.k_proj.bias.view(-1, 8)[:, 3] = 20
    model.bfloat16()
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1)
    inputs = kvpack.Session(pack, model, tokenizer).prepare(QUESTIONS[2])
    whole = torch.tensor([pack.prefix_ids + pack.parts[0].token_ids + inputs["input_ids"][0].tolist()])
    actual = model(**inputs).logits[0].float()
    expected = model(whole).logits[0, -len(actual) :].float()
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_questions_that_ask_the_same_parts_in_turn_each_keep_their_own_focus(tokenizer, monkeypatch):
    """A recurrent model asks in turn where a named pack has no passage for the question."""
    model, focus = tiny_model("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=8), []
    packs = [kvpack.build(model, tokenizer, text, ratio=1) for text in (TEXT, "Dogs ride below.")]
    session, contexts = kvpack.Session(kvpack.compose(packs), model, tokenizer), TransformersEngine.contexts

    def noting(engine, plans):
        focus.append([plan.segments[0].focus for plan in plans])
        return contexts(engine, plans)

    monkeypatch.setattr("kvpack.ask.planning.NOTE_TOKENS", 2)
    monkeypatch.setattr(TransformersEngine, "contexts", noting)
    session.ask_many(["Who is the captain?", "What does a ticket cost?"], max_new_tokens=1)
    assert [TEXT[spans[0].start :].split()[:2] for spans in focus[0]] == [["Captain", "Idra"], ["A", "return"]]

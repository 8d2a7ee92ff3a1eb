import shutil

import pytest
import torch

import kvpack
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.hooks import inputs_for
from tests.tiny import CHATML, QUESTIONS, TEXT, tiny_model, tiny_tokenizer

EXCHANGES = [(f"My locker {number} has the code {number * 7919}.", "Noted.") for number in range(1, 7)]
OTHER = "The Brack tram runs every quarter of an hour. Its driver is Osk."


def talk(reader, model, tokenizer, exchanges=EXCHANGES, **options):
    chat = kvpack.Session(reader, model, tokenizer).chat(effort="fast", focus=False, **options)
    for exchange in exchanges:
        chat.add(*exchange)
    return chat


@torch.no_grad()
def logits_of(chat, question=QUESTIONS[0]):
    (plan, context), model = chat._load(*chat._route(question, {"focus": False})), chat._engine.model
    return model(**inputs_for(model, chat._history.behind(context), [plan.turn])).logits[0, -1]


@torch.no_grad()
def stock_logits(stock, tokenizer, pack, chat):
    turn = Prompt(tokenizer).turn([*chat.messages, {"role": "user", "content": QUESTIONS[0]}])
    return stock(torch.tensor([pack.prefix_ids + pack.parts[0].token_ids + turn])).logits[0, -1]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_at_ratio_one_a_compacted_and_resumed_chat_is_the_stock_model(family, tokenizer, tmp_path, kernels):
    model, stock = tiny_model(family), tiny_model(family)
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32)
    talk(pack, model, tokenizer, EXCHANGES[:4], max_live_tokens=130, ratio=1).save(tmp_path / "talk")
    saved = kvpack.load(tmp_path / "talk")
    assert saved.header.conversation.compacted > 0
    chat = talk(saved, model, tokenizer, EXCHANGES[4:])
    assert len(chat.messages) == 12 and chat.num_live_tokens <= 130
    torch.testing.assert_close(logits_of(chat), stock_logits(stock, tokenizer, pack, chat), atol=2e-4, rtol=0)


def test_answers_are_those_of_ask_with_the_same_messages(session):
    chat = session.chat(focus=False)  # With focus, each earlier turn keeps that of its own question.
    for question in QUESTIONS:
        expected = session.ask(question, messages=chat.messages, max_new_tokens=6, focus=False)
        assert chat.ask(question, max_new_tokens=6) == expected
    assert [message["content"] for message in chat.messages[::2]] == QUESTIONS


@pytest.mark.parametrize("effort", ["standard", "best"])
def test_old_turns_shrink_recent_ones_stay_and_it_beats_dropping_them(effort, exact, model, stock, tokenizer):
    chat = kvpack.Session(exact, model, tokenizer).chat(max_live_tokens=130, ratio=0.3, effort=effort)
    for exchange in EXCHANGES:
        chat.add(*exchange)
        assert 0 < chat.num_live_tokens <= 130
    num_old = chat.num_tokens - chat.num_live_tokens
    assert num_old > 150 and chat.num_slots <= 4 * (chat.num_live_tokens + 0.3 * num_old + 3)
    expected, dropped = stock_logits(stock, tokenizer, exact, chat), talk(exact, model, tokenizer, EXCHANGES[-2:])
    assert (logits_of(chat) - expected).norm() < (logits_of(dropped) - expected).norm()


def test_the_last_position_is_an_error_that_loses_nothing(pack, model, tokenizer, tmp_path):
    chat = talk(pack, model, tokenizer, [("Why? " * 140, "Because.")])
    with pytest.raises(kvpack.GenerationError, match="last position"):
        chat.ask("And then? " * 20)
    assert len(chat.messages) == 2 and chat.positions_left < 120
    chat.add("Go on.", "On and on. " * 30)
    assert chat.positions_left == 0
    chat.save(tmp_path / "talk")
    with pytest.raises(kvpack.GenerationError, match="last position"):
        kvpack.Session(kvpack.load(tmp_path / "talk"), model, tokenizer).chat().ask("So?")


def test_a_stream_that_is_left_is_not_remembered(session):
    chat = session.chat()
    next(chat.stream(QUESTIONS[0]))
    assert chat.messages == [] and chat.num_tokens == 0


def test_a_library_is_searched_each_turn_and_the_saved_chat_needs_it_no_more(pack_path, model, tokenizer, tmp_path):
    kvpack.build(model, tokenizer, OTHER, name="tram.txt").save(tmp_path / "tram.safetensors")
    kvpack.build(model, tokenizer, "Zebras graze.", name="zebra.txt").save(tmp_path / "zebra.safetensors")
    library = kvpack.Library(tmp_path)
    chat = kvpack.Session(library, model, tokenizer).chat()
    assert chat.ask("Qwerty?").finish_reason == "no_match" and chat.messages == []
    asked = ["Who drives the tram?", "Who is the captain?"]
    assert [chat.ask(text, max_new_tokens=3).sources[0].name for text in asked] == ["tram.txt", "ferry.txt"]
    chat.save(tmp_path / "talk.safetensors")
    assert library.num_parts == 3 and not library.problems
    saved = kvpack.load(tmp_path / "talk.safetensors")
    resumed = kvpack.Session(library, model, tokenizer).chat(resume=saved)
    assert resumed.ask("Zebras?", max_new_tokens=1).sources[0].name == "zebra.txt"
    expected = logits_of(chat, "The tram?")
    shutil.rmtree(tmp_path)
    assert [each.source.name for each in saved.header.conversation.documents] == ["tram.txt", "ferry.txt"]
    torch.testing.assert_close(
        logits_of(kvpack.Session(saved, model, tokenizer).chat(), "The tram?"), expected, atol=0.02, rtol=0
    )


def test_a_template_that_rewrites_the_last_turn_is_followed():
    thinking = CHATML.replace("assistant\n{% endif %}", "assistant\n<think></think>{% endif %}")
    model, stock, tokenizer = tiny_model(), tiny_model(), tiny_tokenizer(thinking)
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32)
    chat = talk(pack, model, tokenizer, max_live_tokens=100, ratio=1)
    torch.testing.assert_close(logits_of(chat), stock_logits(stock, tokenizer, pack, chat), atol=2e-4, rtol=0)


def test_a_template_that_rewrites_old_turns_is_refused(model):
    tokenizer = tiny_tokenizer(CHATML.replace("{{ m.content }}", "{{ m.content }}{{ '!' * (loop.revindex > 5) }}"))
    with pytest.raises(kvpack.ModelError, match="rewrites old turns"):
        talk(kvpack.build(model, tokenizer, TEXT), model, tokenizer)


def test_a_conversation_is_no_document_and_knows_its_model(pack, model, tokenizer, tmp_path):
    talk(pack, model, tokenizer, EXCHANGES[:1]).save(tmp_path / "talk")
    saved = kvpack.load(tmp_path / "talk")
    with pytest.raises(kvpack.PackError, match="kvpack chat"):
        kvpack.Session(saved, model, tokenizer).ask("Why?")
    with pytest.raises(kvpack.PackError, match="kvpack chat"):
        saved.append(model, tokenizer, "Why?")
    with pytest.raises(kvpack.ModelMismatchError):
        kvpack.Session(saved, tiny_model(seed=1), tokenizer).chat()

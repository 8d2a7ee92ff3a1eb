"""LangChain's own standard tests, and the samples."""

import functools
import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("langchain_tests")

from langchain_tests.integration_tests import ChatModelIntegrationTests, RetrieversIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

import kvpack
from kvpack.integrations.langchain import ChatKvpack, KvpackRetriever
from kvpack.integrations.llama_index import KvpackQueryEngine
from tests.tiny import TEXT, tiny_model, tiny_tokenizer

SAMPLES = Path(__file__).parents[2] / "samples"


@functools.cache
def session_of(count):
    loaded = tiny_model(), tiny_tokenizer()
    packs = [
        kvpack.build(*loaded, TEXT[: 200 - at], name=f"{at}.txt", ratio=1, fields={"shelf": at}) for at in range(count)
    ]
    return kvpack.Session(kvpack.compose(packs), *loaded)


class Chat:
    chat_model_class = property(lambda self: ChatKvpack)
    chat_model_params = property(lambda self: {"session": session_of(1), "options": {"max_new_tokens": 8}})
    standard_chat_model_params = property(lambda self: {"temperature": 0, "stop": []})  # It calls no API.
    supports_model_override = property(lambda self: False)  # A pack is for one model.


class TestChatUnit(Chat, ChatModelUnitTests):
    pass


class TestChatIntegration(Chat, ChatModelIntegrationTests):
    pass


class TestRetriever(RetrieversIntegrationTests):
    retriever_constructor = property(lambda self: KvpackRetriever)
    retriever_constructor_params = property(lambda self: {"documents": session_of(3)})
    retriever_query_example = property(lambda self: "Who is the captain?")


def test_both_frameworks_give_the_sessions_answer_and_its_citations(monkeypatch):
    monkeypatch.setattr("kvpack.ask.answering.text_of", lambda *_: "Idra Vell.")
    arguments = {"session": session_of(1), "options": {"max_new_tokens": 1}}
    reply, response = (
        ChatKvpack(**arguments).invoke("The captain?"),
        KvpackQueryEngine(**arguments).query("The captain?"),
    )
    assert reply.text == str(response) == "Idra Vell."
    (citation,), (node,) = reply.response_metadata["citations"], response.source_nodes
    assert citation == {"text": node.text, **node.metadata} and (citation["source"], citation["shelf"]) == ("0.txt", 0)


@pytest.mark.parametrize("kind", [ChatKvpack, KvpackRetriever, KvpackQueryEngine])
def test_a_keyword_that_would_be_dropped_is_refused(kind):
    with pytest.raises(kvpack.OptionError, match=r"does not take where.*options="):
        kind(**{"documents" if kind is KvpackRetriever else "session": session_of(1)}, where={"shelf": 1})


def test_langchains_standard_parameters_count():
    chat = ChatKvpack(session=session_of(1), max_tokens=2, temperature=0.5, stop=["."])
    assert chat.options == {"max_new_tokens": 2, "temperature": 0.5, "stop": ["."]}


def test_a_count_of_zero_is_not_taken_for_the_default():
    with pytest.raises(kvpack.OptionError, match="top_k"):
        KvpackRetriever(documents=session_of(1)).invoke("The captain?", k=0)


@pytest.mark.parametrize("name", ["with_langchain.py", "with_llama_index.py"])
def test_the_samples_run(name, run, monkeypatch, capsys):
    run("build", "doc.txt", "--ratio", 1)
    monkeypatch.setattr("kvpack.ask.answers.words_of", lambda text: ["captain"])
    monkeypatch.setattr("kvpack.ask.answers.hard_terms", lambda answer: [])
    monkeypatch.setattr(sys, "argv", [name, ".", "Who is the captain?"])
    runpy.run_path(SAMPLES / name)
    assert "doc.txt: Captain Idra" in capsys.readouterr().out

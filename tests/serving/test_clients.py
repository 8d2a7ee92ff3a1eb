"""Real clients against the real server."""

import json

import pytest
from openai.types import Completion
from pydantic import BaseModel

import kvpack
from kvpack.engines.prompt import Prompt
from tests.serving.test_protocol import USER, text_of
from tests.tiny import CHATML, tiny_tokenizer

SITE = "https://chat.example.org"


class Verdict(BaseModel):
    is_open: bool


@pytest.fixture(scope="module")
def server(start):
    return start("--cors", SITE + "/")


def test_open_webuis_request(server):
    """The fields that version 0.12.4 sends by default, from its middleware.py and routers/openai.py."""
    spec = {"name": "get_current_timestamp", "description": "Now.", "parameters": {"type": "object", "properties": {}}}
    body = {"model": "library", "messages": [{"role": "user", "content": "Who is the captain?"}], "stream": True}
    reply = server.http.post(
        "/v1/chat/completions", json=body | {"tools": [{"type": "function", "function": spec}], "max_tokens": 3}
    )
    *_, last = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
    (annotation,) = last["choices"][0]["delta"]["annotations"]
    assert (annotation["type"], annotation["url_citation"]["url"]) == (
        "url_citation",
        f"{server.url}/#document=ferry.txt",
    )


def test_annotations_are_in_the_protocols_form(server):
    (annotation,) = (reply := server.ask("library", "Who drives the tram?")).choices[0].message.annotations
    title = "Does not support the answer: " * bool(reply.unsupported) + "city/tram.txt"
    assert (annotation.url_citation.title, annotation.url_citation.end_index) == (title, len(text_of(reply)))


def test_langchain_with_tools_and_a_schema(server):
    langchain_openai = pytest.importorskip("langchain_openai")

    @pytest.importorskip("langchain_core.tools").tool
    def clock() -> str:
        """The time."""

    chat = langchain_openai.ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model="ferry.txt", max_tokens=12)
    expected = text_of(server.ask())
    assert (
        chat.bind_tools([clock]).invoke("Why?").text == "".join(each.text for each in chat.stream("Why?")) == expected
    )
    chat.max_tokens = 40
    assert isinstance(chat.with_structured_output(Verdict).invoke("Open?"), Verdict)


def test_llama_index_by_its_default_route(server):
    client = pytest.importorskip("llama_index.llms.openai_like").OpenAILike
    message = pytest.importorskip("llama_index.core.llms").ChatMessage("Why?")
    llm = client(api_base=f"{server.url}/v1", api_key="none", model="ferry.txt", max_tokens=12, temperature=0)
    expected = text_of(server.ask())
    assert llm.complete("Why?").text == list(llm.stream_complete("Why?"))[-1].text == expected
    assert llm.chat([message]).message.content == expected


def test_a_plain_completion_is_in_the_protocols_form(server):
    Completion.model_validate(
        server.client.completions.create(model="ferry.txt", prompt=["Why?"], max_tokens=2).to_dict(), strict=True
    )


def test_a_turn_without_content_and_a_tools_result(server):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function"}]}
    plain = text_of(server.ask(messages=[{"role": "system", "content": "It is noon."}, USER]))
    assert text_of(server.ask(messages=[USER, call, {"role": "tool", "content": "It is noon."}])) == plain
    assert text_of(server.ask(messages=[USER, call, USER])) == text_of(server.ask(messages=[USER, USER]))


def test_two_turns_of_the_user_are_one_where_the_template_demands_it():
    check = "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('No') }}"
    prompt = Prompt(tiny_tokenizer(check + "{% endif %}{% endfor %}" + CHATML))
    assert prompt.turn([USER, USER]) == prompt.question("Why?\n\nWhy?")


def test_penalties_are_openais(server, endless):
    pack, model = kvpack.load(server.folder / "ferry.txt.safetensors"), endless[0]

    def penalise(ids, logits):
        counts = ids[0, start:].bincount(minlength=logits.shape[1])
        return logits - 1.5 * counts - 2 * (counts > 0)

    start = (inputs := kvpack.Session(pack, *endless).prepare("Why?"))["input_ids"].shape[1]
    expected = endless[1].decode(
        model.generate(**inputs, max_new_tokens=60, logits_processor=[penalise])[0, start:], skip_special_tokens=True
    )
    assert text_of(server.ask(max_tokens=60, frequency_penalty=1.5, presence_penalty=2)) == expected
    assert text_of(server.ask(max_tokens=60)) != expected


def test_a_folder_packs_and_a_search_choose_documents(server):
    question = "Does the tram or the ferry run?"
    assert {source["model"] for source in server.ask("city", question).sources} == {"city/tram.txt"}
    chosen = server.ask("library", question, extra_body={"packs": ["zebra.txt", "ferry.txt"]}).sources
    assert [source["model"] for source in chosen] == ["ferry.txt", "zebra.txt"]
    written = server.metric("completion_tokens_total")
    for more in ({"model": "city/"}, {"where": {"path": "city/"}}, {"packs": ["city/tram.txt"]}):
        (found,) = server.http.post("/v1/search", json={"query": question, **more}).json()["data"]
        assert found["model"] == "city/tram.txt" and "Osk" in found["passages"][0]["text"]
    assert server.metric("completion_tokens_total") == written
    assert server.http.post("/v1/search", json={"query": " "}).status_code == 400


def test_only_the_named_site_may_call(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    allowed = [
        server.http.options("/v1/search", headers=asking | {"Origin": site}).headers.get("access-control-allow-origin")
        for site in (SITE, "https://other.example")
    ]
    assert allowed == [SITE, None]
    with pytest.raises(kvpack.OptionError, match="any web page"):
        kvpack.serve(server.folder, cors=["*"])


def test_earlier_turns_are_not_read_again(server, endless):
    pack, messages, unread = kvpack.load(server.folder / "zebra.txt.safetensors"), [], []
    for number in range(5):
        messages.append({"role": "user", "content": f"And {number}?"})
        reply = server.ask("zebra.txt", messages=messages, max_tokens=1 + number, extra_body={"focus": False})
        assert (
            text_of(reply)
            == kvpack.Session(pack, *endless).ask(messages=messages, max_new_tokens=1 + number, focus=False).text
        )
        messages.append({"role": "assistant", "content": text_of(reply) if number % 2 else "Edited."})
        unread.append(reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens)
    assert max(unread) < 45 and reply.usage.prompt_tokens > 250


def test_a_conversation_keeps_its_cache_from_one_document_to_the_next(server, endless):
    talk, messages = kvpack.Session(kvpack.Library(server.folder), *endless).chat(max_new_tokens=1, focus=False), []
    for question in ("Where do zebras graze?", "Who is the captain of the ferry?", "Who drives the tram?"):
        messages.append({"role": "user", "content": question})
        reply = server.ask("library", messages=messages, max_tokens=1, extra_body={"focus": False})
        assert text_of(reply) == talk.ask(question).text
        messages.append({"role": "assistant", "content": text_of(reply)})
    assert reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens < 50

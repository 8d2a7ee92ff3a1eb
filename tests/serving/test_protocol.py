from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import kvpack
from tests.tiny import QUESTIONS

USER = {"role": "user", "content": "Why?"}


@pytest.fixture(scope="module")
def server(start):
    return start()


@pytest.fixture
def ferry(server):
    return kvpack.load(server.folder / "ferry.txt.safetensors")


def text_of(reply):
    return reply.choices[0].message.content


def test_models_are_the_packs_and_the_library(server):
    listed = [model.id for model in server.client.models.list()]
    assert listed == ["library", "city/tram.txt", "ferry.txt", "zebra.txt", "city/"]
    assert server.client.models.retrieve("city/tram.txt").id == "city/tram.txt"
    assert server.http.get("/health").json() == {"status": "ok"}


def test_a_reply_is_the_librarys_answer_whole_or_streamed(server, ferry, endless):
    expected, reply = kvpack.Session(ferry, *endless).ask("Why?", max_new_tokens=12), server.ask()
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict(), strict=True)
    assert (text_of(reply), reply.choices[0].finish_reason) == (expected.text, "length")
    cached, read = (
        len(ferry.prefix_ids) + ferry.header.num_tokens,
        kvpack.Session(ferry, *endless).prepare("Why?")["input_ids"].numel(),
    )
    assert reply.usage.to_dict() == {
        **{"prompt_tokens": cached + read, "completion_tokens": 12, "total_tokens": cached + read + 12},
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    *chunks, last = server.ask(stream=True, stream_options={"include_usage": True})
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage) == ([], reply.usage)


def test_turns_parts_and_a_system_message(server, ferry, endless):
    parts = [{"type": "text", "text": "Who"}, {"type": "text", "text": "sails?"}]
    earlier = server.ask().choices[0].message
    messages = [{"role": "system", "content": "Be brief."}, USER, earlier, {"role": "user", "content": parts}]
    plain = [*messages[:2], {"role": "assistant", "content": earlier.content}]
    expected = kvpack.Session(ferry, *endless).ask("Who\nsails?", messages=plain, max_new_tokens=5)
    assert text_of(server.ask(messages=messages, max_completion_tokens=5)) == expected.text
    assert server.ask(messages=[{"role": "assistant", "content": "Hello!"}, USER]).usage.completion_tokens == 12


def test_sampling_and_stop(server, ferry, endless):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 7}
    expected = kvpack.Session(ferry, *endless).ask("Why?", max_new_tokens=12, **options).text
    assert text_of(server.ask(**options)) == expected != text_of(server.ask(**options | {"seed": -1}))
    stopped = server.ask(stop=expected[4:6], **options)
    assert (text_of(stopped), stopped.choices[0].finish_reason) == (expected.split(expected[4:6])[0], "stop")


def test_the_library_searches_the_question_and_names_its_sources(server):
    messages = [{"role": "system", "content": "Zebras graze."}, {"role": "user", "content": "Who drives the tram?"}]
    (source,) = server.ask("library", messages=messages).sources
    assert source["model"] == "city/tram.txt" and "Osk" in source["passages"][0]["text"] and "path" not in source
    assert next(server.ask("library", "Zebras?", stream=True)).sources[0]["name"] == "zebra.txt"
    nothing = server.ask("library", "Qwerty?")
    assert nothing.sources == [] and "Nothing" in text_of(nothing)


def test_clients_at_once_get_what_they_get_alone_from_packs_that_are_loaded_once(server):
    names = ("ferry.txt", "zebra.txt", "city/tram.txt")
    asked = [(name, question) for name in names for question in (*QUESTIONS, "Well? " * 60)]
    asked += [("library", "Do zebras ride the tram, or the ferry?"), ("library", "The captain?")]
    alone = [text_of(server.ask(*each, max_tokens=20 + number)) for number, each in enumerate(asked)]
    with ThreadPoolExecutor(len(asked)) as pool:
        replies = pool.map(lambda number: server.ask(*asked[number], max_tokens=20 + number), range(len(asked)))
    assert list(map(text_of, replies)) == alone
    assert server.metric("part_loads") == 3


@pytest.mark.parametrize(
    ("change", "status", "code"),
    [
        *(
            ({"model": name}, 404, "model_not_found")
            for name in ("", "city/../ferry.txt", "ferry.txt.safetensors", "\0")
        ),
        *(
            ({name: value}, 400, "unsupported_parameter")
            for name, value in {"n": 2, "tool_choice": "required", "logprobs": True, "min_p": 0.1}.items()
        ),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 4}}}}, 400, "invalid_value"),
        ({"packs": ["library"]}, 404, "model_not_found"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "unsupported_value"),
        *(({name: -1}, 400, "invalid_value") for name in ("temperature", "top_p", "max_tokens", "stop", "messages")),
        *(({"where": where}, 400, "invalid_value") for where in ({"team": "hr"}, {"path": {}}, "hr")),
        ({"max_tokens": 10**6}, 400, "invalid_value"),
        ({"messages": [USER, {"role": "assistant", "content": "So"}]}, 400, "invalid_value"),
        ({"messages": [{"role": "tool", "content": "4"}]}, 400, "invalid_value"),
        ({"messages": [{"role": "user", "content": " "}]}, 400, "invalid_value"),
        ({"messages": [{"role": "user", "content": "a" * 900}], "stream": True}, 400, "context_length_exceeded"),
        ({"user": "a" * 10**6}, 413, "body_too_large"),
    ],
)
def test_refusals(server, change, status, code):
    reply = server.http.post("/v1/chat/completions", json={"model": "ferry.txt", "messages": [USER]} | change)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"model":"\\ud800"}', b'{"user":' + b"[" * 10**5])
def test_a_body_that_is_no_request(server, body):
    headers = {"Content-Type": "application/json"}
    assert server.http.post("/v1/chat/completions", content=body, headers=headers).status_code == 400


def test_what_asks_for_nothing_is_taken(server):
    idle = {"n": 1, "tools": [], "frequency_penalty": 0.0, "user": "me", "stop": None, "logprobs": False}
    assert text_of(server.ask(**idle)) == text_of(server.ask())


def test_other_routes_and_other_host_names(server):
    assert server.http.post("/v1/embeddings").json()["error"]["code"] == "unknown_route"
    for host, status in {
        "packs.example": 403,
        "[": 403,
        "a@localhost/": 403,
        "LOCALHOST:80": 200,
        "[::1]:80": 200,
    }.items():
        assert server.http.get("/v1/models", headers={"Host": host}).status_code == status


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 2},
        {"quote": True},
        {"exact": True},
        {"all_parts": True},
        {"focus": False},
        {"where": {"path": "city/"}},
    ],
)
def test_kvpacks_own_options_answer_as_in_python(server, endless, options):
    question = "Does the tram or the ferry have a captain?"
    expected = kvpack.Session(kvpack.Library(server.folder), *endless).ask(question, max_new_tokens=12, **options)
    reply = server.ask("library", question, extra_body=options)
    assert reply.choices[0].message.content == expected.text
    assert [source["name"] for source in reply.sources] == [source.name for source in expected.sources]
    assert [each["quote"] for each in reply.citations] == [each.quote for each in expected.citations]


def test_a_reply_says_whether_nothing_matched(server):
    assert server.ask("library", "Any zeppelin?").no_match and not server.ask("library", "Hello!").no_match
    *_, last = server.ask("library", "Who is the captain?", stream=True, max_tokens=1)
    assert (last.no_match, last.citations) == (
        False,
        server.ask("library", "Who is the captain?", max_tokens=1).citations,
    )

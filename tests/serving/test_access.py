import json
import random

import pytest

import kvpack

KEYS = {"hr": "h" * 20, "eng": "e" * 20}
SECRETS = {"hr": ("salaries", "quorvex", "blimber"), "eng": ("roadmap", "zantic", "frobble")}
DOCUMENTS = {
    "hr/salaries.txt": "The plan pays Quorvex ninety crowns a year.",
    "hr/old/blimber.txt": "---\nblimber: yes\n---\nThe old plan paid Blimber less.",
    "hr-open/roadmap.txt": "The plan is to ship Zantic in a year.",
    "eng/frobble.txt": "---\nfrobble: yes\n---\nFrobble is the plan after that.",
    "all/menu.txt": "The plan for lunch is soup.",
}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def server(start, log):
    text = f'[hr]\nkey = "{KEYS["hr"]}"\nfolders = ["hr", "all/"]\n[eng]\nkey = "{KEYS["eng"]}"\n'
    (keys := log.with_name("keys.toml")).write_text(text + 'folders = ["eng", "hr-open", "all"]', encoding="utf-8-sig")
    server = start("--keys", keys, "--log", log, documents=DOCUMENTS)
    (server.folder / "hr" / "quorvex.safetensors").write_bytes(
        (server.folder / "all/menu.txt.safetensors").read_bytes()[:-1]
    )
    yield server
    server.stop()
    assert not [key for key in KEYS.values() if key in log.read_text()]


def send(server, who, path, body=None):
    return server.http.request(
        "POST" if body else "GET", path, json=body, headers={"Authorization": f"Bearer {KEYS[who]}"}
    )


def test_no_request_returns_a_word_of_the_other_keys_documents(server):
    rng, seen = random.Random(0), dict.fromkeys(KEYS, "")
    names = [*DOCUMENTS, "hr", "hr/", "hr/old/", "eng/", "all/../hr/salaries.txt", "hr/quorvex", ".", *["library"] * 14]
    words = [*SECRETS["hr"], *SECRETS["eng"], "plan", "year", "crowns", "ship", "Summarise this."]
    options = [{"quote": True}, {"exact": True}, {"all_parts": True}, {"top_k": 9}, {"stream": True}, {"parts": [0]}]
    options += [{"where": where} for where in ({"team": "x"}, {"path": "*"}, {"blimber": "yes"}, {"frobble": "yes"})]
    for _ in range(250):
        who, name, question = rng.choice(list(KEYS)), rng.choice(names), " ".join(rng.sample(words, rng.randint(1, 2)))
        body = {"model": name} | rng.choice([{}, {}, {"packs": rng.sample(names, 2)}, *options])
        earlier = [{"role": "user", "content": "plan"}, {"role": "assistant", "content": "So."}] * rng.randint(0, 1)
        path, body = rng.choice(
            [
                (
                    "/v1/chat/completions",
                    body | {"messages": [*earlier, {"role": "user", "content": question}], "max_tokens": 1},
                ),
                ("/v1/completions", body | {"prompt": question, "max_tokens": 1}),
                ("/v1/search", body | {"query": question}),
                (rng.choice(["/v1/models", f"/v1/models/{name}", "/metrics", "/health"]), None),
            ]
        )
        reply = send(server, who, path, body)
        text, sent = reply.text.lower(), f"{path} {body}".lower()
        others = SECRETS["eng" if who == "hr" else "hr"]
        # An error repeats the name that it was sent.
        assert reply.status_code < 500 and not [
            word for word in others if word in text and (reply.is_success or word not in sent)
        ]
        seen[who] += text * reply.is_success
    assert all(word in seen[who] for who in KEYS for word in SECRETS[who])


def test_what_is_forbidden_looks_like_what_is_missing(server):
    hidden, missing = (send(server, "eng", f"/v1/models/hr/{name}") for name in ("salaries.txt", "nothing.txt"))
    assert hidden.status_code == 404 and hidden.text.replace("salaries", "nothing") == missing.text
    assert server.http.get("/v1/models").status_code == 401


def test_a_score_does_not_depend_on_what_the_key_may_not_read(server):
    before = send(server, "eng", "/v1/search", {"query": "plan year crowns"}).json()
    (server.folder / "hr/copy.safetensors").write_bytes((server.folder / "hr/salaries.txt.safetensors").read_bytes())
    assert "hr/copy" in send(server, "hr", "/v1/search", {"query": "crowns"}).text
    assert send(server, "eng", "/v1/search", {"query": "plan year crowns"}).json() == before


def test_one_keys_conversation_is_no_cache_for_another(server):
    def cached(who, *turns):
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        body = {"model": "all/menu.txt", "messages": messages, "max_tokens": 1}
        return send(server, who, "/v1/chat/completions", body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    first = cached("hr", "Any soup?")
    assert cached("eng", "Any soup?", "Yes.", "Why?") == first < cached("hr", "Any soup?", "Yes.", "Why?")


def test_the_log_has_names_and_no_keys_or_questions(server, log):
    server.http.get(f"/{KEYS['hr']}?key={KEYS['hr']}")
    send(server, "hr", "/v1/completions", {"model": "library", "prompt": "Whose crowns, xyzzy?", "max_tokens": 7})
    server.stop()
    last = json.loads(log.read_text().splitlines()[-1])
    assert (last["key"], last["status"], last["route"], last["completion_tokens"]) == ("hr", 200, "/v1/completions", 7)
    assert last["sources"][-1].startswith("hr/") and 0 < last["first_token_seconds"] <= last["seconds"]
    assert not [word for word in (*KEYS.values(), "xyzzy") if word in log.read_text()]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[a]\nkey = SECRETSECRETSECRET", "line 2"),
        ('[a]\nkey = "SECRETSECRETSECRET"', "another form"),
        ('[a]\nkey = "SECRET"\nfolders = ["a"]', "16 or more"),
        ('[a]\nkey = "SECRETSECRETSECRET"\nfolders = ["../a"]', "within"),
        ('[a]\nkey = "SECRETSECRETSECRET"\nfolders = [""]', "within"),
        ("# none", "no key"),
    ],
)
def test_a_mistake_in_the_file_is_named_without_its_key(tmp_path, text, cause):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(kvpack.OptionError, match=cause) as error:
        kvpack.serve(tmp_path, keys=tmp_path / "keys", port=0)
    assert "SECRET" not in str(error.value)

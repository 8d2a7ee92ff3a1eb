"""These packs stand for those that users have stored. Never rebuild one."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from transformers import Cache

import kvpack
from tests.asking.test_chat import logits_of as chat_logits
from tests.tiny import TEXT, next_logits

FROZEN = Path(__file__).parents[1] / "frozen"


def logits_of(pack, model, tokenizer):
    is_chat = pack.header.conversation is not None
    return (chat_logits(pack.chat(model, tokenizer)) if is_chat else next_logits(pack, model, tokenizer))[:16]


@pytest.mark.parametrize("path", sorted(FROZEN.glob("*.safetensors")), ids=lambda path: path.stem)
def test_it_opens_whole_and_answers_as_it_did(path, kernels):
    pack = kvpack.load(path)
    if pack.header.model.state_size and not hasattr(Cache, "get_recurrent_state"):
        pytest.skip("needs the newest transformers")
    model, tokenizer = pack.load_model(
        FROZEN / ("model" if pack.header.format == 1 else "hybrid-model"), dtype="float32"
    )
    pack.verify(model, tokenizer)
    expected = torch.tensor(json.loads((FROZEN / "logits.json").read_text())[path.stem])
    torch.testing.assert_close(logits_of(pack, model, tokenizer), expected, atol=1e-3, rtol=0)


def test_their_texts_and_labels_are_still_there():
    plain, parts = (kvpack.read_document(FROZEN / f"format-1{kind}.safetensors") for kind in ("", "-parts"))
    assert (plain.text, plain.fields) == (TEXT, {"shelf": 3})
    assert parts == kvpack.Document(TEXT, "ferry.pdf", "Ferry", (0, 99), (kvpack.Heading(99, 1, "Fares"),))
    assert len(kvpack.read_header(FROZEN / "format-1-conversation.safetensors").conversation.messages) == 6


def test_a_program_written_against_the_first_release_prints_what_it_did(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(FROZEN / "program.py")
    assert capsys.readouterr().out == "121 233 165 63\n121 233 165 63\n2\n219 184 25 25\n256 11 202 2\n"

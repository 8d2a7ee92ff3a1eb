"""These packs stand for those that users have stored. Never rebuild one."""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from transformers import Cache

import kvpack
from tests.ask.test_chat import logits_of as chat_logits
from tests.tiny import TEXT, next_logits

FROZEN = Path(__file__).parents[1] / "frozen"


def logits_of(pack, model, tokenizer):
    is_chat = pack.header.conversation is not None
    return (
        chat_logits(kvpack.Session(pack, model, tokenizer).chat()) if is_chat else next_logits(pack, model, tokenizer)
    )[:16]


@pytest.mark.parametrize("path", sorted(FROZEN.glob("*.safetensors")), ids=lambda path: path.stem)
def test_it_opens_whole_and_answers_as_it_did(path, kernels):
    pack = kvpack.load(path)
    if pack.header.model.state_size and not hasattr(Cache, "get_recurrent_state"):
        pytest.skip("needs the newest transformers")
    model, tokenizer = pack.load_model(
        FROZEN / ("hybrid-model" if pack.header.model.state_size else "model"), dtype="float32"
    )
    pack.verify(model, tokenizer)
    tolerance = 1e-3 if pack.header.format < 3 else 0.03  # Each path rounds its own pages to 8 bits.
    expected = torch.tensor(json.loads((FROZEN / "logits.json").read_text())[path.stem])
    torch.testing.assert_close(logits_of(pack, model, tokenizer), expected, atol=tolerance, rtol=0)


def test_their_texts_and_labels_are_still_there():
    plain, parts = (kvpack.read_document(FROZEN / f"format-1{kind}.safetensors") for kind in ("", "-parts"))
    assert (plain.text, plain.fields) == (TEXT, {"shelf": 3})
    assert parts == kvpack.Document(TEXT, "ferry.pdf", "Ferry", (0, 99), (kvpack.Heading(99, 1, "Fares"),))
    assert len(kvpack.read_header(FROZEN / "format-1-conversation.safetensors").conversation.messages) == 6


def test_a_stored_pack_of_parts_gives_the_tokens_that_it_gave_in_the_first_release():
    session = kvpack.Session(kvpack.load(FROZEN / "format-1-parts.safetensors"), FROZEN / "model", dtype="float32")
    inputs = session.prepare(["Does Osk sail the ferry?"])
    output = session.model.generate(**inputs, max_new_tokens=4)
    assert output[0, inputs["input_ids"].shape[1] :].tolist() == [219, 184, 25, 25]


@pytest.mark.parametrize(
    "name", ["format-1", "format-1-4-bits", "format-1-32-bits", "format-1-parts", "format-1-appended"]
)
def test_building_an_old_pack_upgrades_it_without_its_model_and_changes_no_number(name, tmp_path):
    old = kvpack.load(path := shutil.copy(FROZEN / f"{name}.safetensors", tmp_path))
    new = kvpack.build_file(path).pack
    assert new.header == msgspec.structs.replace(old.header, format=1 if name == "format-1-4-bits" else 3)
    new.verify()  # The header has each tensor's checksum.
    model, tokenizer = new.load_model(FROZEN / "model", dtype="float32")
    assert torch.equal(*(logits_of(each, model, tokenizer) for each in (new, old)))


def test_an_old_pack_that_is_fitted_again_keeps_its_bits_unless_others_are_given(tmp_path):
    path, model = shutil.copy(FROZEN / "format-1.safetensors", tmp_path), str(FROZEN / "model")
    assert kvpack.build_file(path, tmp_path / "new", model=model).pack.header.settings.bits == 16
    assert kvpack.build_file(path, model=model, bits=8).pack.header.settings.bits == 8


def test_an_upgrade_on_a_full_disk_ends_in_a_message_and_leaves_the_pack(tmp_path):
    path = Path(shutil.copy(FROZEN / "format-1-parts.safetensors", tmp_path))
    result = subprocess.run(
        [sys.executable, "-B", "-m", "kvpack", "build", path],  # Without -B, the limit cuts bytecode files short.
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert result.returncode == 1 and "Cannot write" in result.stderr and "Traceback" not in result.stderr
    assert path.read_bytes() == (FROZEN / path.name).read_bytes() and list(tmp_path.iterdir()) == [path]

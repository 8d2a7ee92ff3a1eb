import contextlib
import os
import random
import re
import resource
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch

import kvpack
from kvpack.cli.inspect import inspect
from tests.hardening.damage import cut, edit_header, edit_table, edit_tensor, flip, resealed
from tests.tiny import TEXT, tiny_model

NUM_DAMAGED = int(os.environ.get("KVPACK_TEST_DAMAGED", 1500))
CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture(scope="module")
def kinds(tokenizer, tmp_path_factory):
    """The bytes of a pack of each kind, with its model."""
    llama, sliding, path = tiny_model(), tiny_model("gemma3_text"), tmp_path_factory.mktemp("kinds") / "pack"
    paged = kvpack.Document(TEXT, "a.pdf", "Ferry", (0, 99), (kvpack.Heading(99, 1, "Fares"),), {"shelf": [3]})
    made = []
    for model, settings in [
        *((llama, each) for each in ({}, {"part_tokens": 128}, {"bits": 4}, {"keep_text": False}, {"portable": True})),
        (sliding, {"bits": 16}),
    ]:
        pack = kvpack.build(model, tokenizer, paged, effort="fast", **settings)
        pack.save(path)
        made.append((path.read_bytes(), model))
    chat = kvpack.Session(pack, sliding, tokenizer).chat(max_live_tokens=60, effort="fast")
    for _ in range(3):
        chat.add("Who sails?", "Idra.")
    chat.save(path)
    unfinished = Path(__file__).parents[1] / "frozen/format-3-unfinished.safetensors"
    own = kvpack.load_model(str(unfinished.with_name("model")), dtype="float32")[0]
    return [*made, (path.read_bytes(), sliding), (unfinished.read_bytes(), own)]


def use(path, model, tokenizer):
    """Each may refuse it, as it would a pack of another model, but only with a KvpackError."""
    pack = kvpack.load(path)
    for action in (
        lambda: inspect([str(path)], heads=True, text=False, as_json=False),
        lambda: inspect([str(path)], heads=False, text=True, as_json=True),
        lambda: kvpack.Library(path).search("ferry"),
        lambda: kvpack.Session(pack, model, tokenizer).ask(
            "The ferry fares?", max_new_tokens=1, quote=True, exact=True
        ),
        lambda: (
            kvpack.Session(pack, model, tokenizer).chat(max_live_tokens=999).ask("The ferry fares?", max_new_tokens=1)
        ),
    ):
        with contextlib.suppress(kvpack.KvpackError):
            action()


def test_a_damaged_pack_is_refused_or_is_a_valid_one(kinds, tokenizer, tmp_path, capsys):
    path, outcomes = tmp_path / "pack.safetensors", Counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for seed in range(NUM_DAMAGED):
        rng = random.Random(seed)
        (data, model), damage = (
            rng.choice(kinds),
            rng.choice([flip, flip, cut, edit_table, *[edit_header] * 4, edit_tensor]),
        )
        path.write_bytes(damage(data, rng))
        try:
            kvpack.load(path).verify()
            is_valid = True
        except kvpack.PackError:
            is_valid = False
        assert not (is_valid and damage in (flip, cut)), seed
        outcomes[damage.__name__, "valid" if is_valid else "refused"] += 1
        # Nothing makes a user verify a pack before asking it.
        with contextlib.suppress(kvpack.PackError):
            use(path, model, tokenizer)
        assert not CONTROL_CODES.search("".join(capsys.readouterr())), seed
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"{sorted(outcomes.items())}; peak memory grew by {growth:.0f} MB")
    assert growth < 300 and outcomes["edit_header", "valid"] and outcomes["edit_tensor", "refused"]


@pytest.mark.parametrize(
    "change",
    [
        lambda header, tensors: header["settings"]["template_args"].update(chat_template="{{ 1 }}"),
        lambda header, tensors: header["model"].update(revision="../../elsewhere"),
        lambda header, tensors: header["source"].update(headings=[[0, 10**18, "Rebuilding would count to this"]]),
        lambda header, tensors: header.update(fields={"a": "a" * 17_000_000}),
    ],
)
def test_a_header_that_would_do_harm_is_refused_unread(pack_path, change):
    pack_path.write_bytes(resealed(pack_path.read_bytes(), change))
    tracemalloc.start()
    with pytest.raises(kvpack.PackError, match="damaged"):
        kvpack.read_header(pack_path)
    assert tracemalloc.get_traced_memory()[1] < 10**6
    tracemalloc.stop()


@pytest.mark.parametrize(
    "setting", ['"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}', '"attn_implementation": "some/kernel"']
)
def test_a_pack_cannot_have_a_models_code_run(setting, pack_path, model_folder, tmp_path):
    config = (model_folder / "config.json").read_text().rstrip().removesuffix("}")
    (tmp_path / "config.json").write_text(f"{config}, {setting}}}")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    pack_path.write_bytes(
        resealed(pack_path.read_bytes(), lambda header, _: header["model"].update(name=str(tmp_path)))
    )
    with pytest.raises(kvpack.ModelError, match="code"):
        kvpack.load(pack_path).load_model()
    assert not (tmp_path / "ran").exists()


def test_no_verb_passes_on_control_codes(run, model_folder):
    code = "\x1b]0;owned\x07\x9b2J"
    document = kvpack.Document(f"Ferry {code} fares.", code, code, (0,), (kvpack.Heading(0, 1, code),), {code: code})
    kvpack.build(*kvpack.load_model(model_folder), document, system=code).save("a.safetensors")
    for verb in (
        ("inspect", "--text"),
        ("inspect", "--json"),
        ("search", "ferry"),
        ("ask", "Ferry?", "--quote"),
        ("eval",),
    ):
        result = run(verb[0], "a.safetensors", *verb[1:])
        assert result.status == 0 and not CONTROL_CODES.search(result.out + result.err)
    piped = subprocess.run([sys.executable, "-m", "kvpack", "extract", "a.safetensors"], capture_output=True, text=True)
    assert "fares" in piped.stdout and not CONTROL_CODES.search(piped.stdout)


def test_verify(run, kinds, model_folder):
    Path("packs").mkdir()
    for name, data in {
        "good": kinds[1][0],
        "end": kinds[1][0][:-1] + b"\2",
        "start": b"\1" * 20 + kinds[0][0][20:],
    }.items():
        Path(f"packs/{name}.safetensors").write_bytes(data)
    safetensors.torch.save_file({"weight": torch.ones(3)}, "packs/model.safetensors")
    result = run("verify", "packs")
    assert (result.status, [line.split()[0] for line in result.out.splitlines()]) == (
        1,
        ["FAILED", "ok", "FAILED", "3"],
    )
    assert run("verify", "packs/good.safetensors", "-m", model_folder).status == 0
    Path("other.safetensors").write_bytes(kinds[5][0])
    assert "other weights" in run("verify", "other.safetensors", "-m", model_folder, "--json").out

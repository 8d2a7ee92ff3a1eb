import hashlib
import json
import os
import stat
import struct

import numpy as np
import pytest
import safetensors.torch
import torch

import kvpack
from kvpack.format.tensors import stored_floats, stored_integers
from tests.hardening.damage import resealed
from tests.tiny import TEXT, next_logits


def test_a_reader_written_from_the_specification_agrees(pack, pack_path):
    data = pack_path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    table, payload = json.loads(data[8 : 8 + length]), data[8 + length :]
    ((key, text),) = table.pop("__metadata__").items()
    header = json.loads(text)
    assert (key, header["format"]) == ("kvpack", 3)
    assert hashlib.sha256(text.encode()[79:]).hexdigest() == header["checksum"]
    for group, info in [("prefix.", header["prefix"]), ("parts.0.", header["parts"][0])]:
        digest = hashlib.sha256()
        for name in sorted(name for name in table if name.startswith(group)):
            entry = table[name]
            digest.update(
                f"{name.removeprefix(group)} {entry['dtype']} {','.join(map(str, entry['shape']))}\n".encode()
            )
            digest.update(payload[slice(*entry["data_offsets"])])
        assert digest.hexdigest() == info["checksum"]
    assert payload[slice(*table["parts.0.text"]["data_offsets"])].decode() == TEXT
    assert table["parts.0.keys"]["shape"] == [pack.header.num_slots, 8]
    assert table["parts.0.keys"]["dtype"] == "U8" and "prefix.keys" not in table


def test_a_loaded_pack_is_the_saved_one(pack, pack_path, model, tokenizer):
    loaded = kvpack.load(pack_path)
    assert loaded.header == pack.header == kvpack.read_header(pack_path)
    assert (loaded.prefix_ids, loaded.parts[0].token_ids) == (pack.prefix_ids, pack.parts[0].token_ids)
    assert torch.equal(next_logits(loaded, model, tokenizer), next_logits(pack, model, tokenizer))


def test_a_loaded_pack_outlives_its_file(pack, exact, pack_path, model, tokenizer):
    loaded = kvpack.load(pack_path)
    exact.save(pack_path)
    pack_path.unlink()
    assert loaded.parts[0].text == TEXT
    assert torch.equal(next_logits(loaded, model, tokenizer), next_logits(pack, model, tokenizer))


def test_a_file_overwritten_in_place_is_noticed(pack_path, model, tokenizer):
    loaded = kvpack.load(pack_path)
    before = next_logits(loaded, model, tokenizer)
    pack_path.write_bytes(b"gone")
    assert torch.equal(next_logits(loaded, model, tokenizer), before)
    with pytest.raises(kvpack.PackError, match="damaged"):
        kvpack.Session(loaded, model.bfloat16(), tokenizer).prepare("Why?")  # Another dtype reads the file again.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.update(format=4), "Upgrade kvpack"),
        (lambda header: header["settings"].update(ratio=7), "not valid"),
        (lambda header: header["parts"][0].update(slots=5), "shapes"),
    ],
)
def test_an_edited_header(pack_path, change, message):
    pack_path.write_bytes(resealed(pack_path.read_bytes(), lambda header, _: change(header)))
    with pytest.raises(kvpack.PackError, match=message):
        kvpack.load(pack_path)


def test_what_is_not_a_pack_is_overwritten_only_by_force(pack, tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"weight": torch.ones(3)}, path, {"format": "pt"})
    before = path.read_bytes()
    with pytest.raises(kvpack.PackError, match="not a pack"):
        pack.save(path)
    assert path.read_bytes() == before
    pack.save(path, force=True)
    assert kvpack.load(path).header == pack.header


def test_a_truncated_pack_is_called_damaged_and_may_be_replaced(pack, pack_path):
    pack_path.write_bytes(pack_path.read_bytes()[:100])
    with pytest.raises(kvpack.PackError, match="cut short"):
        kvpack.read_header(pack_path)
    pack.save(pack_path)
    assert kvpack.load(pack_path).header == pack.header


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "Full"), kvpack.PackError)]
)
def test_an_interrupted_save_leaves_the_old_pack_and_nothing_else(exact, pack_path, monkeypatch, fault, raised):
    def fail(_):
        raise fault

    before = pack_path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        exact.save(pack_path)
    assert pack_path.read_bytes() == before
    assert list(pack_path.parent.iterdir()) == [pack_path]


def test_permissions_follow_the_umask_or_the_file_replaced(pack, tmp_path):
    path, old = tmp_path / "pack", os.umask(0o027)
    try:
        pack.save(shared := tmp_path / "shared")
        shared.chmod(0o644)
        kvpack.load(shared).save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o600)
        kvpack.load(shared).save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    finally:
        os.umask(old)


def test_saving_writes_through_a_link(exact, pack_path):
    link = pack_path.with_name("link")
    link.symlink_to(pack_path)
    exact.save(link)
    assert link.is_symlink()
    assert kvpack.read_header(pack_path) == exact.header


def test_numbers_too_large_for_a_type_get_a_wider_one():
    assert stored_floats(np.float32([6e4]), 16).dtype.name == "float16"
    assert stored_floats(np.float32([7e4]), 16).dtype.name == "bfloat16"
    assert [stored_integers([n]).tolist() for n in (255, 256, 65_536)] == [[255], [256], [65_536]]

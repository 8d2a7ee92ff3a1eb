import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvpack
from kvpack.compact import appending
from tests.tiny import QUESTIONS, TEXT, next_logits, slots_of, tiny_model

MORE = "Dogs ride on the <|end|> car deck. 价格 is fair.\n"


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize(("end", "gap"), [("", "\n\n"), (" \n", "")])
def test_at_ratio_one_appending_equals_building_the_whole(family, end, gap, tokenizer, tmp_path):
    model = tiny_model(family)
    pack = kvpack.build(model, tokenizer, TEXT + end, ratio=1, bits=32)
    pack.append(model, tokenizer, MORE).append(model, tokenizer, "Bye.").save(tmp_path / "pack")
    pack, text = kvpack.load(tmp_path / "pack"), TEXT + end + gap + MORE + "Bye."
    whole = kvpack.build(model, tokenizer, text, ratio=1, bits=32)
    assert kvpack.read_document(tmp_path / "pack").text == text
    assert pack.parts[0].kept_by_token() == whole.parts[0].kept_by_token()
    assert (pack.parts[0].token_ids, pack.header.num_slots) == (whole.parts[0].token_ids, whole.header.num_slots)
    torch.testing.assert_close(*(next_logits(each, model, tokenizer) for each in (pack, whole)), atol=2e-4, rtol=0)


def test_the_old_text_is_not_read_again_and_the_budget_holds(model, tokenizer):
    pack = kvpack.build(model, tokenizer, TEXT, bits=16)
    longest = []
    model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: longest.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    longer = pack.append(model, tokenizer, MORE)
    assert max(longest) < pack.header.num_tokens
    assert longer.header.num_slots == 4 * math.ceil(0.2 * longer.header.num_tokens)
    old, new = slots_of(pack), slots_of(longer)
    torch.testing.assert_close(vars(new.where(new.origins < pack.header.num_tokens)), vars(old), atol=0, rtol=0)
    assert kvpack.evaluate(model, tokenizer, longer, QUESTIONS).packs[0].fidelity > 0.4


@pytest.mark.parametrize("settings", [{"part_tokens": 220}, {"bits": 4}])
def test_a_full_part_is_followed_by_new_ones(settings, model, tokenizer, tmp_path):
    document = kvpack.Document(TEXT, "ferry.pdf", pages=(0, 99))
    pack = kvpack.build(model, tokenizer, document, effort="fast", **settings)
    addition = kvpack.Document("Wombats " * 40, pages=(0, 160), headings=(kvpack.Heading(160, 1, "Wombats"),))
    pack.append(model, tokenizer, addition).append(model, tokenizer, "Zebras.").save(tmp_path / "pack")
    longer, read = kvpack.load(tmp_path / "pack"), kvpack.read_document(tmp_path / "pack")
    assert read.text == f"{TEXT}\n\n{addition.text}Zebras." and read.headings[0].start == len(TEXT) + 162
    assert longer.header.parts[0].checksum == pack.header.parts[0].checksum
    assert all(part.num_tokens <= settings.get("part_tokens", 640) for part in longer.parts)
    (source,) = kvpack.Session(longer, model, tokenizer).ask("Zebras?", max_new_tokens=1).sources
    assert (source.part, source.pages[-1]) == (len(longer.parts) - 1, 5) and source.part > 0


def test_what_cannot_be_appended_to_is_refused(pack, model, tokenizer):
    with pytest.raises(kvpack.ModelMismatchError):
        pack.append(tiny_model(seed=1), tokenizer, MORE)
    with pytest.raises(kvpack.DocumentError, match="empty"):
        pack.append(model, tokenizer, " \n")
    with pytest.raises(kvpack.PackError, match="--no-text"):
        kvpack.build(model, tokenizer, TEXT, keep_text=False).append(model, tokenizer, MORE)


def test_a_new_part_from_a_model_that_turns_its_keys_otherwise_is_refused(pack, model, tokenizer):
    assert len(pack.append(model.bfloat16(), tokenizer, MORE).parts) == 1
    with pytest.raises(kvpack.ModelMismatchError, match="rotary"):
        pack.append(model, tokenizer, MORE * 12)


def test_two_appends_at_once_both_land(pack_path, model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(kvpack.Pack, "load_model", lambda *args, **kwargs: (model, tokenizer))
    for name in ("Wombats", "Zebras"):
        (tmp_path / name).write_text(name)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: kvpack.append_file(pack_path, tmp_path / name), ("Wombats", "Zebras")))
    assert sorted(kvpack.read_document(pack_path).text.split()[-2:]) == ["Wombats", "Zebras"]
    assert len(list(tmp_path.iterdir())) == 3


def test_a_pack_that_was_rebuilt_meanwhile_is_left(pack_path, exact, model_folder, tmp_path, monkeypatch):
    (tmp_path / "more").write_text(MORE)
    monkeypatch.setattr(appending, "append_document", lambda old, *args, **kwargs: exact.save(pack_path) or old)
    with pytest.raises(kvpack.PackError, match="meanwhile"):
        kvpack.append_file(pack_path, tmp_path / "more", model=str(model_folder))
    assert kvpack.read_header(pack_path) == exact.header


def test_at_8_bits_the_old_slots_hardly_move_over_many_appends(pack, model, tokenizer):
    longer = pack
    for number in range(8):
        longer = longer.append(model, tokenizer, f"Rule {number} holds.")
    old, new = slots_of(pack), slots_of(longer)
    new = new.where(new.origins < pack.header.num_tokens)
    assert (new.keys - old.keys).norm() < 0.015 * old.keys.norm() and torch.equal(new.values, old.values)

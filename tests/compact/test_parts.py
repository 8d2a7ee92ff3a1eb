import pytest
import safetensors.torch
from hypothesis import given
from hypothesis import strategies as st

import kvpack
from kvpack.ask.parts import context_of
from kvpack.compact.building import split_into_parts
from kvpack.compact.fidelity import estimate_with_margin, mean_kl
from kvpack.compact.probing import probe_part
from kvpack.compact.settings import make_settings
from kvpack.readers.text import read_markdown
from tests.tiny import TEXT, tiny_config

CONFIG = tiny_config()


def parts_of(document, tokenizer, part_tokens=None):
    document = kvpack.Document(document) if isinstance(document, str) else document
    return split_into_parts(CONFIG, tokenizer, document, make_settings(part_tokens=part_tokens))


PIECES = st.sampled_from(
    ["word ", "End. ", "\n\n", "\n", "# Title\n", "## Part\n", "渡轮。", "🙂", "x" * 90, " " * 90, "<|end|>"]
)


@given(pieces=st.lists(PIECES, min_size=1, max_size=120), limit=st.integers(64, 200))
def test_parts_keep_to_their_limit_and_leave_nothing_out(tokenizer, pieces, limit):
    document = read_markdown(text := "".join(pieces) + "z")
    done = 0
    for part in parts_of(document, tokenizer, limit):
        start, end = part.span or (0, len(text))
        assert start <= done < end and part.text.endswith(text[start:end])
        assert 0 < len(part.token_ids) <= limit and 2 not in part.token_ids
        done = end
    assert done == len(text)


def test_parts_start_at_headings_under_their_title(tokenizer):
    sections = [f"## Deck {number}\n\n{'Some words here. ' * 5}\n\n{'More words. ' * 5}\n\n" for number in range(5)]
    parts = parts_of(read_markdown("# Ferry\n\n" + "".join(sections)), tokenizer, 200)
    assert [part.text for part in parts] == [
        f"# Ferry\n\n{sections[0]}",
        *(f"Ferry\n\n{each}" for each in sections[1:]),
    ]


def test_each_part_of_a_long_table_has_its_header_and_whole_rows(tokenizer):
    header, rows = "| City | People |\n| --- | --- |\n", [f"| St. Town. Port {at} | {at} |" for at in range(60)]
    parts = parts_of(read_markdown("# Cities\n\n" + header + "\n".join(rows)), tokenizer, 200)
    assert len(parts) > 3 and all(part.text.startswith(f"Cities\n\n{header}| St.") for part in parts[1:])
    assert [line for part in parts for line in part.text.split("\n") if "Town" in line] == rows


def test_a_long_text_is_tokenized_in_chunks(tokenizer, monkeypatch):
    monkeypatch.setattr("kvpack.compact.building._CHUNK_CHARACTERS", 50)
    (whole,) = parts_of(TEXT, tokenizer)
    assert tokenizer.decode(whole.token_ids) == TEXT.strip() and sum(whole.token_lengths) == len(TEXT)
    assert max(len(part.token_ids) for part in parts_of(TEXT * 5, tokenizer, 100)) <= 100


def test_a_part_within_a_section_names_it_and_parts_are_balanced(tokenizer):
    parts = parts_of(read_markdown("# Ferry\n\n## Fares\n\n" + "Some words here. " * 120), tokenizer, 400)
    assert all(part.text.startswith("Ferry > Fares\n\nSome words") for part in parts[1:])
    assert min(len(part.token_ids) for part in parts) > 0.75 * max(len(part.token_ids) for part in parts)


@pytest.mark.parametrize("filler", ["Some words. ", "words ", "\n\nSome words. "])
def test_a_fact_is_whole_in_one_part_wherever_the_cut_falls(tokenizer, filler):
    fact = "Ask for Idra. She has key 71. "
    for count in range(50):
        text = filler * count + fact + filler * (70 - count)
        assert any(fact.strip() in part.text for part in parts_of(text, tokenizer, 200))


def test_a_pack_of_parts_is_plain_safetensors_and_gives_its_document_back(model, tokenizer, tmp_path):
    text = "\n\n".join([TEXT] * 4)
    document = kvpack.Document(text, "a.pdf", "Ferry", (0, 400), (kvpack.Heading(0, 1, "The"),), {"shelf": 3})
    pack = kvpack.build(model, tokenizer, document, ratio=0.3, keep_recent=5)
    pack.save(path := tmp_path / "pack")
    assert len(pack.parts) > 3 and pack.file_bytes == path.stat().st_size
    assert kvpack.read_document(path) == document
    assert safetensors.torch.load_file(path)["parts.2.token_ids"].tolist() == pack.parts[2].token_ids
    assert [part.source.pages for part in (pack.parts[0], pack.parts[-1])] == [(1,), (2,)]
    # The estimate of short parts follows answers from the text, and an evaluation those that the model writes.
    loss = 1 - kvpack.evaluate(model, tokenizer, pack).packs[0].fidelity
    assert 1 - pack.fidelity == pytest.approx(loss, rel=0.2)


def test_the_estimate_counts_the_kl_of_the_held_back_probes_as_the_manual_says(model, tokenizer):
    settings = make_settings(effort="fast")
    probed = probe_part(model, parts_of(TEXT, tokenizer)[0], settings)
    pack = kvpack.build(model, tokenizer, TEXT, effort="fast")
    kl, estimate = (
        mean_kl(model, context_of(pack.parts[0], model), probed.answers.held_back),
        pack.header.parts[0].estimate,
    )
    assert estimate.kl == pytest.approx(1.1 * kl, rel=1e-3)
    assert estimate.fidelity == pytest.approx(1 - 1.1 * kl / probed.kl_without_document, rel=1e-3)


@pytest.mark.parametrize(("kl", "fidelity"), [(0.1, 0.89), (0.95, 0), (1.5, -0.5)])
def test_the_margin_alone_takes_no_fidelity_below_zero(kl, fidelity):
    assert estimate_with_margin(kl, 1.0, 6).fidelity == pytest.approx(fidelity)


def test_a_size_or_a_fidelity_holds_over_all_parts(model, tokenizer):
    assert 0.9 * 60_000 < kvpack.build(model, tokenizer, TEXT * 4, max_size=60_000, effort="fast").file_bytes <= 60_000
    header = kvpack.build(model, tokenizer, TEXT, min_fidelity=0.8, part_tokens=150, effort="fast").header
    assert len(header.parts) == 2 and all(part.estimate.fidelity >= 0.8 for part in header.parts)
    assert header.settings.ratio == pytest.approx(header.num_slots / header.full_slots, abs=0.01)

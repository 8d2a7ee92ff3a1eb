import pytest

from kvpack.compact.probes import held_back, instruction, make_probes, split_passages
from kvpack.compact.settings import EFFORTS, effort_for, make_settings
from kvpack.engines.prompt import Prompt
from tests.tiny import TEXT

SCRIPTS = {
    "english": TEXT,
    "chinese": "渡轮每天七点四十分从二号码头出发。船长已经驾驶了十九年！往返票十四元，自行车免费。大雾时停航",
    "thai": "เรือข้ามฟากออกเวลาเจ็ดโมงสี่สิบจากท่าเรือที่สองกัปตันขับเรือมาสิบเก้าปีแล้ว",
    "arabic": "تغادر العبارة في السابعة. من هو القبطان؟ تذكرة العودة بأربعة عشر.",
    "log": "\n".join(f"12:{minute} GET /a/{minute * 7} 200" for minute in range(10, 40)),
}


@pytest.mark.parametrize("text", SCRIPTS.values(), ids=SCRIPTS)
def test_passages_cover_the_text_in_any_script(tokenizer, text):
    passages = ["".join(words) for words in split_passages(text, Prompt(tokenizer), 24)]
    assert "".join(passages) == text
    assert len(passages) > 1 and max(len(passage.encode()) for passage in passages) < 128


@pytest.mark.parametrize("text", [*SCRIPTS.values(), "Hi", "?", "🙂" * 200], ids=[*SCRIPTS, "word", "mark", "emoji"])
@pytest.mark.parametrize("effort", [*EFFORTS, "by length"])
def test_the_fit_never_sees_a_held_back_question(tokenizer, text, effort):
    effort = EFFORTS.get(effort) or effort_for(make_settings(), len(text.encode()))
    probes = make_probes(text, Prompt(tokenizer), make_settings(), effort)
    unseen = held_back(text, prompt := Prompt(tokenizer), make_settings(), effort)
    turns = [prompt.question(own) for each in unseen for own in (each, instruction(each, prompt))]
    assert probes.quoted and unseen
    for turn in probes.quoted + probes.sampled + probes.checks:
        assert len(turn) <= 384 and "\ufffd" not in tokenizer.decode(turn)
        assert not any(turn[: len(held)] == held for held in turns)


def test_a_chinese_document_is_asked_in_chinese(tokenizer):
    unseen = held_back(SCRIPTS["chinese"], Prompt(tokenizer), make_settings(), EFFORTS["standard"])
    assert unseen and all("？" in each for each in unseen)


def test_the_fast_effort_quotes_the_passages_with_names_and_numbers(tokenizer):
    text = "and then it rained all day long. the code of the gate is 4711 now."
    probes = make_probes(text, Prompt(tokenizer), make_settings(), EFFORTS["fast"])
    assert [
        tokenizer.decode(turn).split("assistant\n")[1] for turn in probes.quoted if turn[-1] == tokenizer.eos_token_id
    ] == ["the code of the gate is 4711 now.<|end|>"]


def test_every_row_of_a_long_table_is_quoted(tokenizer):
    text = "\n".join(f"| clerk | {1000 + 7 * row} | in the office by the river |" for row in range(80))
    probes = make_probes(text, Prompt(tokenizer), make_settings(), EFFORTS["standard"])
    answers = " ".join(tokenizer.decode(turn).split("assistant\n")[1] for turn in probes.quoted)
    assert len(text) > 2048 and all(str(1000 + 7 * row) in answers for row in range(80))

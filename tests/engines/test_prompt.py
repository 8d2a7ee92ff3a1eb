import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import kvpack
from kvpack.engines.prompt import Prompt
from tests.tiny import CHATML, SPECIAL, TEXT, tiny_tokenizer

NO_SYSTEM_ROLE = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHATML
DROPS_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
TRIMS = CHATML.replace("m.content", "m.content | trim")
DATED = "Today is {{ strftime_now('%f') }}.\n" + CHATML
THINKS = CHATML.replace("m.content", "m.content.split('</think>')[-1]") + (
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)


def all_ids(prompt, text, messages):
    return prompt.prefix_ids() + prompt.document(text)[0] + prompt.turn(messages)


def user(content):
    return {"role": "user", "content": content}


def sentencepiece(template):
    """Puts a space before the text, merges spaces into words and adds BOS, as Llama 2, Mistral and Phi-3 do."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Metaspace(prepend_scheme="first"),
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.Split("\n", "isolated"),
        ]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(
        [TEXT, "[INST] Who? [/INST] Question: Answer:"], trainers.BpeTrainer(special_tokens=SPECIAL)
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template)


@pytest.mark.parametrize(
    "tokenizer",
    [
        tiny_tokenizer(),
        tiny_tokenizer(TRIMS),
        sentencepiece("{{ bos_token }}[INST] {{ messages[0].content }} [/INST]"),
        sentencepiece("{{ bos_token }}" + CHATML),
    ],
    ids=["plain", "trims", "space before the document", "both add BOS"],
)
def test_the_pieces_add_up_to_the_templates_own_tokens(tokenizer):
    expected = tokenizer.apply_chat_template([user(f"{TEXT}\n\nWho? ")], add_generation_prompt=True)["input_ids"]
    assert all_ids(Prompt(tokenizer), f"\n{TEXT}\n", [user("Who? ")]) == expected
    assert expected.count(1) <= 1


@pytest.mark.parametrize("tokenizer", [tiny_tokenizer(None), sentencepiece(None)], ids=["no BOS", "BOS"])
def test_no_template(tokenizer):
    messages = [user("Who?"), {"role": "assistant", "content": "Idra"}, user("Who?")]
    expected = tokenizer.encode(f"{TEXT}\n\nQuestion: Who?\nAnswer: Idra\n\nQuestion: Who?\nAnswer:")
    assert all_ids(Prompt(tokenizer), TEXT, messages) == expected


@pytest.mark.parametrize(
    ("template", "prefix"),
    [
        (CHATML, "<|start|>system\nBe brief.<|end|>\n<|start|>user\n"),
        (NO_SYSTEM_ROLE, "<|start|>user\nBe brief.\n\n"),
        (DROPS_SYSTEM, "<|start|>user\nBe brief.\n\n"),
        (None, "Be brief.\n\n"),
    ],
)
def test_the_system_prompt_is_never_lost(template, prefix):
    tokenizer = tiny_tokenizer(template)
    assert tokenizer.decode(Prompt(tokenizer, "Be brief.").prefix_ids()) == prefix


def test_a_template_that_prints_the_time_keeps_the_packs_own_prefix(model):
    tokenizer = tiny_tokenizer(DATED)
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1)
    assert tokenizer.decode(pack.prefix_ids).startswith("Today is ")
    turn = kvpack.Session(pack, model, tokenizer).prepare("Who?")["input_ids"][0]
    assert tokenizer.decode(turn) == "\n\nWho?<|end|>\n<|start|>assistant\n"


def test_thinking_is_off_unless_asked_and_the_pack_remembers(model):
    tokenizer = tiny_tokenizer(THINKS)
    for arguments, ending in [(None, "assistant\n<think></think>"), ({"enable_thinking": True}, "assistant\n")]:
        pack = kvpack.build(model, tokenizer, TEXT, ratio=1, template_args=arguments)
        assert tokenizer.decode(kvpack.Session(pack, model, tokenizer).prepare("Who?")["input_ids"][0]).endswith(ending)


def test_a_template_may_rewrite_earlier_turns():
    tokenizer = tiny_tokenizer(THINKS)
    tokenizer.add_tokens(["<think>", "</think>"])
    turn = Prompt(tokenizer).turn(
        [user("Who?"), {"role": "assistant", "content": "<think>Hm</think>Idra"}, user("a</think>b")]
    )
    assert "assistant\nIdra<|end|>\n<|start|>user\na</think>b<|end|>" in tokenizer.decode(turn)
    assert turn.count(tokenizer.convert_tokens_to_ids("</think>")) == 1


def test_a_template_that_loses_the_document_is_refused():
    with pytest.raises(kvpack.ModelError, match="exactly once"):
        Prompt(tiny_tokenizer("Nothing"))


@given(
    st.lists(st.sampled_from([*SPECIAL, "<", "<|", "{{ 1 }}", "{}", "0", "x", " ", "\n", "价", "🙂"]), min_size=1).map(
        "".join
    )
)
def test_users_text_stays_text(tokenizer, text):
    text = f"a{text}b"
    prompt = Prompt(tokenizer, system=text)
    ids = all_ids(prompt, text, [user(text)])
    assert [token for token in ids if token < len(SPECIAL)] == [3, 2, 3, 2, 3]
    assert tokenizer.decode(ids).count(text) == 3
    assert prompt.document(text)[1][-1] == len(text)

"""Models with recurrent layers or shared keys, and text through wrappers that also take pictures."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import AttentionInterface, AutoConfig, Cache

import kvpack
from kvpack.ask.parts import context_of
from kvpack.engines.transformers.architecture import CHECKED_FAMILIES, architecture_of, loader_for
from kvpack.engines.transformers.placement import rotations_for
from kvpack.engines.transformers.prefill import prefill, read_on
from tests.tiny import QUESTIONS, TEXT, cache_of, next_logits, tiny_config, tiny_model, whole_prompt

needs_newest = pytest.mark.skipif(not hasattr(Cache, "get_recurrent_state"), reason="needs the newest transformers")
pytestmark = [pytest.mark.slow, needs_newest]

_MIXED = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")} | _MIXED
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_GRANITE = {"shared_intermediate_size": 16, "num_local_experts": 0, **_MAMBA}
_SHARED = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "sliding_window": 24, "hidden_size_per_layer_input": 8}
_SHARED |= {"vocab_size_per_layer_input": 260}
_SHARED["layer_types"] = [f"{kind}_attention" for kind in ("full", "sliding", "full", "sliding", "full")]
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1}
HYBRIDS = {
    "qwen3_5_text": {**_DELTA, "rope_parameters": {**_ROPE, "partial_rotary_factor": 1.0}},
    "qwen3_next": {**_DELTA, **_EXPERTS, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8},
    "granitemoehybrid": {**_MIXED, **_GRANITE},
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_d_state": 8,
        "use_mamba_kernels": False,
        **_EXPERTS,
    },
}
OTHERS = {
    "gemma3n_text": {**_SHARED, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 5},
    "gemma4_text": {**_SHARED, "global_head_dim": 16},
}
# In Gemma 4 31B and 26B, a sliding layer has four times the key heads of the others, at half the size.
_LARGE = {**_SHARED, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "global_head_dim": 16}
_LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
_LARGE |= {"attention_k_eq_v": True, "use_bidirectional_attention": "vision", "initializer_range": 0.15}
GEMMA4 = {
    "gemma4_text 31B": _LARGE,
    "gemma4_text 26B": {**_LARGE, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
}
GEMMA4["gemma4_text 26B"]["moe_intermediate_size"] = 16
_EYES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPED = {
    "ministral3": ("mistral3", {"sliding_window": None}, _PIXTRAL),
    "qwen2_5_vl_text": ("qwen2_5_vl", {"rope_parameters": _ROPE}, _EYES),
    "qwen3_vl_text": ("qwen3_vl", {"rope_parameters": _ROPE}, _EYES),
}
ALL = [*HYBRIDS, *OTHERS, *GEMMA4, *WRAPPED]


def make(family):
    if family not in WRAPPED:
        return tiny_model(family.split()[0], **(HYBRIDS | OTHERS | GEMMA4)[family])
    wrapper, text, vision = WRAPPED[family]
    text = tiny_config(family, **text).to_dict()
    config = AutoConfig.for_model(wrapper, text_config=text, vision_config=vision, initializer_range=0.25)
    torch.manual_seed(0)
    return loader_for(config).from_config(config).eval()


def test_the_families_called_checked_are_tested():
    assert set(ALL) - set(GEMMA4) == CHECKED_FAMILIES


@pytest.mark.parametrize("family", ALL)
@torch.no_grad()
def test_an_exact_pack_gives_the_stock_logits(family, tokenizer, tmp_path):
    stock = make(family)
    stock.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = kvpack.load_model(tmp_path, dtype="float32")[0]
    kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32).save(tmp_path / "pack")
    pack = kvpack.load(tmp_path / "pack")
    assert pack.header.format == 3 and bool(pack.header.model.state_size) == bool(family in HYBRIDS)
    inputs = kvpack.Session(pack, model, tokenizer).prepare(QUESTIONS)  # They differ in length, so two are padded.
    for row, logits in enumerate(model(**inputs).logits[:, -3:]):
        torch.testing.assert_close(logits, stock(whole_prompt(pack, inputs, row)).logits[0, -3:], atol=1e-3, rtol=0)

    for beams in (2, 1):
        options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "num_beams": beams}
        inputs = kvpack.Session(pack, model, tokenizer).prepare(QUESTIONS)
        expected = [stock.generate(whole_prompt(pack, inputs, row), **options)[0, -6:].tolist() for row in range(3)]
        assert model.generate(**inputs, **options)[:, -6:].tolist() == expected
    for answer, own in zip(
        kvpack.Session(pack, model, tokenizer).ask_many(QUESTIONS, max_new_tokens=6, focus=False), expected, strict=True
    ):
        assert list(answer.token_ids) == own[: len(answer.token_ids)]
    kvpack.detach(model)
    torch.testing.assert_close(
        model(prompt := whole_prompt(pack, inputs)).logits, stock(prompt).logits, atol=1e-3, rtol=0
    )
    report = kvpack.check_model(tmp_path)
    assert (report.status, report.num_weights) == ("tested", stock.num_parameters())


# 26B attends as 31B does, and its random router turns any small error into a large one.
@pytest.mark.parametrize("family", [each for each in ALL if each != "gemma4_text 26B"])
def test_a_compacted_pack_is_as_faithful_as_it_estimates_and_joins_another(family, tokenizer):
    model = make(family)
    pack = kvpack.build(model, tokenizer, TEXT, ratio=0.3)
    assert pack.header.num_slots < pack.header.full_slots
    assert kvpack.evaluate(model, tokenizer, pack, QUESTIONS, focus=False).packs[0].fidelity > 0.3
    # A focus costs a random model much, and unevenly. So the estimate is held to questions of its own kind.
    measured, estimate = kvpack.evaluate(model, tokenizer, pack).packs[0].kl, pack.header.parts[0].estimate
    assert measured / 3 < estimate.kl < 3 * measured  # It has three probes.
    other = kvpack.build(model, tokenizer, "The bakery's captain is Olo.", ratio=1, effort="fast")
    session = kvpack.Session(kvpack.compose([pack, other]), model, tokenizer)
    assert len(session.ask("Captain?", max_new_tokens=2).sources) == 2


def test_folded_heads_take_no_more_room_and_move_with_their_part(tokenizer):
    model = make("gemma4_text 31B")
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1, effort="fast")
    assert pack.header.model.heads * pack.header.model.head_size == 8 * 8
    context, token_ids = context_of(pack.parts[0], model), [100, 101]
    near, far = (
        read_on(model, prefill(model, []).behind(replace(context.without_slots(), num_tokens=at)), token_ids).keys
        for at in (0, 300)
    )
    for rotation, before, after in zip(rotations_for(model, context), near, far, strict=True):
        torch.testing.assert_close(rotation.move(before, 300), after, atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def hybrid():
    return make("qwen3_5_text")


@pytest.fixture(scope="module")
def two(hybrid, tokenizer):
    texts = {"ferry": TEXT, "bakery": "The bakery opens at dawn. Its captain is Olo."}
    return [kvpack.build(hybrid, tokenizer, text, name=name, ratio=1, bits=32) for name, text in texts.items()]


def test_the_best_part_is_read_and_the_others_passages_follow_as_text(hybrid, two, tokenizer):
    inputs = kvpack.Session(kvpack.compose(two), hybrid, tokenizer).prepare("Who is captain of the Orrin ferry?")
    assert "Its captain is Olo." in tokenizer.decode(inputs["input_ids"][0])
    assert cache_of(inputs).contexts[0].state.equal(context_of(two[0].parts[0], hybrid).state)


def test_a_chat_reads_its_history_again_behind_another_document(hybrid, two, tokenizer, tmp_path):
    both, options = kvpack.compose(two), {"max_new_tokens": 5, "top_k": 1}
    talk = kvpack.Session(both, hybrid, tokenizer).chat(**options)
    for question in ("When is the ferry?", "When does the bakery open?", "What about bicycles on the ferry?"):
        expected = kvpack.Session(both, hybrid, tokenizer).ask(question, messages=talk.messages, **options)
        assert talk.ask(question).token_ids == expected.token_ids
        talk.save(tmp_path / "talk")
    resumed = kvpack.Session(kvpack.load(tmp_path / "talk"), hybrid, tokenizer).chat(**options)
    assert resumed.ask("And the ferry in fog?").token_ids == talk.ask("And the ferry in fog?").token_ids


def test_appended_text_carries_the_state_on(hybrid, two, tokenizer):
    longer = two[0].append(hybrid, tokenizer, " Dogs ride free.")
    whole = kvpack.build(hybrid, tokenizer, TEXT + " Dogs ride free.", ratio=1, bits=32)
    torch.testing.assert_close(
        next_logits(longer, hybrid, tokenizer), next_logits(whole, hybrid, tokenizer), atol=1e-3, rtol=0
    )


@torch.no_grad()
def test_a_copy_of_a_cache_has_a_state_of_its_own_and_none_can_be_cropped(hybrid, two, tokenizer):
    hybrid(**(inputs := kvpack.Session(two[0], hybrid, tokenizer).prepare("Why?")))
    twin, token = copy.deepcopy(cache := cache_of(inputs)), torch.tensor([[50]])
    assert torch.equal(hybrid(input_ids=token, cache=cache).logits, hybrid(input_ids=token, cache=twin).logits)
    with pytest.raises(kvpack.GenerationError, match="cropped"):
        cache.crop(-1)


def test_gradients_pass_the_recurrent_layers(hybrid, tokenizer):
    assert kvpack.build(hybrid, tokenizer, TEXT[:60], ratio=0.05, effort="best").header.parts[0].estimate.kl < 10


def test_granite_4_with_attention_alone_is_no_hybrid():
    config = tiny_config("granitemoehybrid", layer_types=["attention"] * 2, **_GRANITE)
    assert architecture_of(config).recurrent_layers == () and architecture_of(config).num_layers == 2


@torch.no_grad()
def test_a_model_with_flash_attention_keeps_it_for_all_but_packs(model, stock, exact, tokenizer, monkeypatch):
    """The kernel needs a GPU, so torch's stands in. Like the real one, it finds its name in the configuration."""
    names = set()

    def flash(module, *args, **kwargs):
        names.add(module.config._attn_implementation)
        return AttentionInterface()["sdpa"](module, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", flash)
    model.config._attn_implementation = "flash_attention_2"
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32)
    torch.testing.assert_close(next_logits(pack, model, tokenizer), next_logits(exact, stock, tokenizer))
    assert names == {"flash_attention_2"}

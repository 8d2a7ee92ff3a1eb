import dataclasses

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import kvpack
from kvpack.attention import paged
from kvpack.engines.transformers import prefill
from kvpack.engines.transformers.architecture import TESTED_FAMILIES, architecture_of
from kvpack.format.tensors import stored_integers
from tests.tiny import FAMILIES, QUESTIONS, TEXT, from_config, next_logits, tiny_config, tiny_model, whole_prompt


def gemma3_with_vision():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return from_config(
        AutoConfig.for_model(
            "gemma3",
            text_config=tiny_config("gemma3_text").to_dict(),
            vision_config={**vision, "image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
            initializer_range=0.25,
        )
    )


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "gemma3": gemma3_with_vision,
    "llama3": lambda: tiny_model(
        rope_parameters={**LLAMA3_ROPE, "rope_theta": 5e5, "original_max_position_embeddings": 128}
    ),
    "dynamic_ntk": lambda: tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
    "float64": lambda: tiny_model().double(),
}


def make(family):
    return VARIANTS[family]() if family in VARIANTS else tiny_model(family)


def with_doubled_slots(pack, *, bias):
    """Store some slots of the full layers twice, a different number in each head, with this bias on both copies."""
    part, model = pack._contents.parts[0](), pack.header.model
    picks, biases = [], []
    for index, slots in enumerate(torch.arange(len(part.bias)).split(np.diff(part.offsets).tolist())):
        count = 0 if model.windows[index // model.heads] else len(slots) // (2 + index % model.heads)
        picks.append(torch.cat([slots[:count], slots]))
        biases.append(torch.cat([torch.full((2 * count,), bias), torch.zeros(len(slots) - count)]))
    offsets = stored_integers(torch.tensor([0, *map(len, picks)]).cumsum(0).numpy())
    pick = torch.cat(picks).numpy()
    part = dataclasses.replace(
        part,
        keys=part.keys[pick],
        values=part.values[pick],
        bias=torch.cat(biases).numpy(),
        origins=part.origins[pick],
        offsets=offsets,
    )
    return kvpack.Pack(dataclasses.replace(pack._contents, parts=[lambda: part]))


def test_the_families_called_tested_are_tested():
    assert set(FAMILIES) == TESTED_FAMILIES


@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS])
@torch.no_grad()
def test_an_exact_pack_gives_the_stock_logits_and_needs_its_bias(family, tokenizer, tmp_path, kernels):
    model, stock = make(family), make(family)
    kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32).save(tmp_path / "pack")
    pack = kvpack.load(tmp_path / "pack")
    inputs = kvpack.Session(pack, model, tokenizer).prepare(QUESTIONS[2])
    prompt, length = whole_prompt(pack, inputs), inputs["input_ids"].shape[1]
    expected = stock(prompt).logits[0, -length:]
    torch.testing.assert_close(model(**inputs).logits[0], expected, atol=2e-4, rtol=0)

    halved, dropped = (with_doubled_slots(pack, bias=bias) for bias in (-0.69314718, 0.0))
    torch.testing.assert_close(
        next_logits(halved, model, tokenizer, QUESTIONS[2]), expected[-1].float(), atol=2e-4, rtol=0
    )
    assert (next_logits(dropped, model, tokenizer, QUESTIONS[2]) - expected[-1]).abs().max() > 4e-3

    greedy = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    inputs = kvpack.Session(pack, model, tokenizer).prepare(QUESTIONS)
    for row, tokens in enumerate(model.generate(**inputs, **greedy)):
        assert tokens[-8:].tolist() == stock.generate(whole_prompt(pack, inputs, row), **greedy)[0, -8:].tolist()
    assert torch.equal(model(prompt).logits, stock(prompt).logits)


@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS])
def test_a_compacted_pack_keeps_its_budget_and_beats_no_document(family, tokenizer):
    model = make(family)
    pack = kvpack.build(model, tokenizer, TEXT, ratio=0.3)
    by_window = list(zip(pack.header.model.windows, pack.parts[0].slots_per_head(), strict=True))
    shrunk = [count for window, counts in by_window if window is None for count in counts]
    assert sum(shrunk) == len(shrunk) * -(-3 * len(TEXT) // 10)
    assert all(count == window - 1 for window, counts in by_window if window for count in counts)
    # A random model attends to anything, so a focus on tokens that were merged costs it far more than a real one.
    assert kvpack.evaluate(model, tokenizer, pack, QUESTIONS, focus=False).packs[0].fidelity > 0.5
    assert 0 < pack.fidelity < 1
    assert kvpack.Session(pack, model, tokenizer).ask("Who?", max_new_tokens=3).token_ids


def test_gemma_3_as_it_is_published_loads_and_generates(tokenizer, tmp_path):
    model = gemma3_with_vision()
    model.generation_config.cache_implementation = "hybrid"
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    loaded, tokenizer = kvpack.load_model(tmp_path, dtype="float32")
    pack = kvpack.build(loaded, tokenizer, TEXT, ratio=1, bits=32)
    inputs = kvpack.Session(pack, loaded, tokenizer).prepare("Why?")
    expected = model.generate(whole_prompt(pack, inputs), max_new_tokens=5)[0, -5:]
    assert torch.equal(loaded.generate(**inputs, max_new_tokens=5)[0, -5:], expected)


@pytest.mark.parametrize("text", ["Hi", "Eighteen letters.."])
@torch.no_grad()
def test_a_window_that_still_holds_part_of_the_prefix(text, tokenizer):
    model = tiny_model("gemma3_text")
    pack = kvpack.build(model, tokenizer, text, ratio=1, bits=32)
    inputs = kvpack.Session(pack, model, tokenizer).prepare("Why?")
    logits = model(**inputs).logits
    expected = tiny_model("gemma3_text")(whole_prompt(pack, inputs)).logits[:, -logits.shape[1] :]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("deepseek_v3", {}, "latent attention"),
        ("mamba", {}, "no transformer|no attention"),
        ("recurrent_gemma", {}, "recurrent layers"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "no transformer"),
        ("t5", {}, "encoder-decoder"),
        ("mistral", {"sliding_window": 4096}, "no layer to shrink"),
    ],
)
def test_unsupported_designs_are_refused_from_the_configuration(family, changes, reason):
    with pytest.raises(kvpack.ModelError, match=reason):
        architecture_of(AutoConfig.for_model(family, **changes))


def test_a_model_with_attention_of_its_own_is_refused(tokenizer):
    with pytest.raises(kvpack.ModelError, match="does not take an attention function"):
        kvpack.build(tiny_model("xglm"), tokenizer, TEXT)


@pytest.mark.parametrize("family", ["gemma", "starcoder2", "olmo"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_unknown_family_that_passes_the_check_is_accepted(family, dtype, tokenizer):
    pack = kvpack.build(tiny_model(family).to(dtype), tokenizer, TEXT, ratio=1)
    assert pack.header.parts[0].estimate.kl < 1e-2


def test_an_unknown_family_that_fails_the_check_is_refused_and_left_as_it_was(tokenizer, monkeypatch):
    plain = paged.attend
    monkeypatch.setattr(paged, "attend", lambda q, k, v, bias, *more: plain(q, k, v, bias * (bias < -9), *more))
    model = tiny_model("olmo")
    with pytest.raises(kvpack.ModelError, match="does not reproduce"):
        kvpack.build(model, tokenizer, TEXT)
    assert model.config._attn_implementation == "sdpa"


def test_a_window_that_the_model_does_not_use_is_caught_by_the_check(tokenizer):
    model = tiny_model("olmo", sliding_window=24, layer_types=["sliding_attention", "full_attention"])
    with pytest.raises(kvpack.ModelError, match="does not reproduce"):
        prefill.check_family(model, architecture_of(model.config))


def test_a_document_that_will_not_fit_in_memory_is_refused_before_the_prefill(model, tokenizer, monkeypatch):
    monkeypatch.setattr("kvpack.engines.transformers.devices.free_bytes", lambda device: 1000)
    monkeypatch.setattr(prefill, "_ReportingCache", None)
    with pytest.raises(kvpack.ModelError, match=r"needs about .* is free"):
        kvpack.build(model, tokenizer, TEXT)


def longrope_model():
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [3.0, 5.0], "rope_theta": 100.0}
    return tiny_model(
        "phi3",
        max_position_embeddings=2048,
        sliding_window=None,
        original_max_position_embeddings=600,
        rope_parameters=rope,
    )


@pytest.mark.parametrize("repeats", [1, 4])
@torch.no_grad()
def test_longrope_is_exact_on_either_side_of_its_switch(repeats, tokenizer):
    model = longrope_model()
    pack = kvpack.build(model, tokenizer, TEXT * repeats, ratio=1, bits=32)
    expected = longrope_model()(
        whole_prompt(pack, kvpack.Session(pack, model, tokenizer).prepare(QUESTIONS[0]))
    ).logits[0, -1]
    torch.testing.assert_close(next_logits(pack, model, tokenizer), expected, atol=2e-4, rtol=0)


def test_longrope_never_crosses_its_switch(tokenizer):
    model = longrope_model()
    assert max(part.num_tokens for part in kvpack.build(model, tokenizer, TEXT * 2, ratio=1).parts) < 600 - 384
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1)
    with pytest.raises(kvpack.GenerationError, match="allows 600 positions"):
        model.generate(
            **kvpack.Session(pack, model, tokenizer).prepare("Why? " * 75), max_new_tokens=50, min_new_tokens=50
        )

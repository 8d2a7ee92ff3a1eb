import shutil

import pytest
import torch

import kvpack
from tests.tiny import CHATML, QUESTIONS, TEXT, next_logits, tiny_model, tiny_tokenizer, whole_prompt


def with_lora(seed=1, alpha=8):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, lora_alpha=alpha, target_modules=["k_proj", "o_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = tiny_model()
    torch.manual_seed(seed)
    return peft.get_peft_model(model, config).eval()


def test_other_weights_are_refused_with_both_names(tokenizer):
    instruct, base = tiny_model(name_or_path="org/instruct"), tiny_model(seed=1, name_or_path="org/base")
    pack = kvpack.build(instruct, tokenizer, TEXT, ratio=1)
    with pytest.raises(kvpack.ModelMismatchError, match=r"org/instruct, and org/base has other weights"):
        kvpack.Session(pack, base, tokenizer).prepare("Why?")


def test_one_tensor_changed_in_place_is_noticed(pack, model, tokenizer):
    kvpack.Session(pack, model, tokenizer).prepare("Why?")
    model.model.layers[1].mlp.down_proj.weight.data += 0.002
    with pytest.raises(kvpack.ModelMismatchError):
        kvpack.Session(pack, model, tokenizer).prepare("Why?")


@pytest.mark.parametrize("rope", [{"rope_type": "default", "rope_theta": 5e4}, {"rope_type": "linear", "factor": 2.0}])
def test_other_positions_are_refused(pack, tokenizer, rope):
    with pytest.raises(kvpack.ModelMismatchError, match="position settings"):
        kvpack.Session(pack, tiny_model(rope_parameters={"rope_theta": 1e4, **rope}), tokenizer).prepare("Why?")


def test_another_template_or_vocabulary_is_refused(pack, model):
    with pytest.raises(kvpack.ModelMismatchError, match="tokenizer"):
        kvpack.Session(pack, model, tiny_tokenizer(CHATML.replace("\n", " "))).prepare("Why?")
    grown = tiny_tokenizer()
    kvpack.Session(pack, model, grown).prepare("Why?")
    grown.add_tokens(["ferry"])
    with pytest.raises(kvpack.ModelMismatchError, match="tokenizer"):
        kvpack.Session(pack, model, grown).prepare("Why?")


def test_the_same_weights_in_another_folder_and_dtype_are_accepted(model_folder, tmp_path):
    model, tokenizer = kvpack.load_model(model_folder, dtype="float32")
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1)
    moved = pack.load_model(shutil.copytree(model_folder, tmp_path / "moved"), dtype="bfloat16")
    assert moved[0].dtype == torch.bfloat16
    assert next_logits(pack, *moved).argmax() == next_logits(pack, model, tokenizer).argmax()


@torch.no_grad()
def test_a_lora_pack_equals_the_adapted_model(tokenizer):
    model = with_lora()
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32)
    inputs = kvpack.Session(pack, model, tokenizer).prepare(QUESTIONS[0])
    expected = with_lora().generate(whole_prompt(pack, inputs), max_new_tokens=8)
    assert torch.equal(model.generate(**inputs, max_new_tokens=8)[:, -8:], expected[:, -8:])
    with pytest.raises(kvpack.GenerationError):
        model.generate(**inputs, max_new_tokens=8)


def test_adapters_are_told_apart(pack, tokenizer):
    adapted = kvpack.build(with_lora(), tokenizer, TEXT, ratio=1)
    for which, model in [
        (pack, with_lora()),
        (adapted, tiny_model()),
        (adapted, with_lora(2)),
        (adapted, with_lora(alpha=4)),
    ]:
        with pytest.raises(kvpack.ModelMismatchError, match="adapter"):
            kvpack.Session(which, model, tokenizer).prepare("Why?")


def test_a_disabled_adapter_is_the_base_model(pack, model, tokenizer):
    adapted = with_lora()
    with adapted.disable_adapter():
        torch.testing.assert_close(next_logits(pack, adapted, tokenizer), next_logits(pack, model, tokenizer))


def test_a_pack_loads_its_adapter_again(model_folder, tmp_path):
    with_lora().save_pretrained(tmp_path / "lora")
    loaded = kvpack.load_model(model_folder, adapter=str(tmp_path / "lora"))
    pack = kvpack.build(*loaded, TEXT)
    assert pack.header.model.adapter == str(tmp_path / "lora")
    assert torch.equal(next_logits(pack, *pack.load_model()), next_logits(pack, *loaded))

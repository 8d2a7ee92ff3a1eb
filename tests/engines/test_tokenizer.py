"""The tokenizer that asking uses, against that of transformers."""

import shutil

import jinja2
import pytest
import transformers

import kvpack
from kvpack.engines.identity import own_tokenizer, tokenizer_hash
from kvpack.engines.prompt import Prompt
from kvpack.engines.tokenizer import Tokenizer
from kvpack.engines.transformers.identity import identify
from tests.tiny import CHATML, TEXT, tiny_tokenizer

TURNS = [{"role": role, "content": f" {role}'s <é> "} for role in ("user", "assistant", "user")]
FANCY = """{{ bos_token }}{% set state = namespace(count=0) %}
  {% for m in messages %}
    {% if loop.index > 8 or tools or documents %}{% break %}{% endif %}
    {% set state.count = state.count + 1 %}
    {% if m.role == 'assistant' %}{% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}
    {% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}
  {% endfor %}
{{ dict(n=state.count) | tojson }} {{ strftime_now('%Y')[:2] }} {{ enable_thinking }} {{ add_generation_prompt }}
"""


def prompt_of(tokenizer):
    prompt = Prompt(tokenizer, "Be brief.")
    return prompt.prefix_ids(), prompt.document(f"{TEXT} <|end|> 价格"), prompt.turn(TURNS), tokenizer_hash(tokenizer)


@pytest.mark.parametrize("template", [CHATML, FANCY, None, {"default": CHATML, "tool_use": FANCY}])
def test_it_prompts_as_transformers_does(template):
    original = tiny_tokenizer(template)
    own = Tokenizer.from_text(Tokenizer.text_of(original))
    assert prompt_of(own) == prompt_of(original)
    assert isinstance(template, dict) or "in_transformers" not in vars(own)
    assert own.batch_decode(own(["a<s>", "b"])["input_ids"], skip_special_tokens=True) == ["a", "b"]


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__ }}", "{{ namespace(__html__=1) }}"])
def test_a_template_stays_in_its_sandbox(template, tokenizer):
    with pytest.raises(jinja2.exceptions.SecurityError):
        Tokenizer(tokenizer.backend_tokenizer, template, {}).apply_chat_template(TURNS, tokenize=False)


def test_loading_a_model_keeps_its_tokenizer_until_the_files_change(model_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(model_folder, tmp_path / "model")
    model, tokenizer = kvpack.load_model(folder)
    own = identify(model, tokenizer)
    with monkeypatch.context() as patch:
        patch.delattr(transformers.AutoTokenizer, "from_pretrained")
        assert prompt_of(own_tokenizer(own, folder)) == prompt_of(tokenizer)
    (kept,) = (tmp_path / "cache/kvpack/tokenizers").iterdir()
    whole = kept.read_bytes()
    kept.write_bytes(whole[:-9])
    assert own_tokenizer(own, folder).eos_token_id == 2 and kept.read_bytes() == whole
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept))  # Nothing can be written there.
    assert own_tokenizer(own, folder).eos_token_id == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert own_tokenizer(own, folder).eos_token_id == 0


@pytest.mark.real
def test_a_real_models_tokenizer_is_the_same():
    original = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert prompt_of(Tokenizer.from_text(Tokenizer.text_of(original))) == prompt_of(original)

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForQuestionAnswering

from kvpack.search.encoder import Encoder

PAIR = ("Who sails?", "Captain Idra Vell has sailed the ferry for years.")


@pytest.fixture(params=["bert", "roberta", "xlm-roberta"])
def saved(request, tmp_path, tokenizer):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(request.param, vocab_size=len(tokenizer), initializer_range=0.2, **shape)
    model = AutoModelForQuestionAnswering.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias") or "LayerNorm" in name:  # They start as 0 or 1, which would hide a mix-up.
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return model, Encoder(lambda file: str(tmp_path / file), max_tokens=80)


def test_it_gives_the_states_and_logits_of_transformers_but_for_rounding(saved):
    model, encoder = saved
    states, tokens = encoder(*PAIR)
    ids, types = torch.tensor([tokens.ids]), torch.tensor([tokens.type_ids])
    with torch.no_grad():
        expected = model(ids, token_type_ids=types, output_hidden_states=True)
    assert types.any()
    for own, exact in (
        (states, expected.hidden_states[-1]),
        (encoder.head("qa_outputs", states)[:, 1], expected.end_logits),
    ):
        assert np.linalg.norm(own - exact[0].numpy()) < 0.06 * exact.norm()


def test_a_long_text_is_cut_and_a_special_token_in_it_stays_text(saved, tokenizer):
    _, encoder = saved
    assert len(encoder("ferry " * 500)[0]) == 80
    assert tokenizer.eos_token_id not in encoder(f"Who {tokenizer.eos_token} sails?")[1].ids


def test_the_graph_is_written_once_and_again_if_it_is_damaged(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expected, written, write = saved[1](*PAIR)[0], [], Encoder._graph
    monkeypatch.setattr(Encoder, "_graph", lambda self: written.append(self) or write(self))

    def num_written_after_a_start():
        np.testing.assert_array_equal(Encoder(lambda file: str(tmp_path / file), 80)(*PAIR)[0], expected)
        return len(written)

    assert [num_written_after_a_start() for _ in range(2)] == [1, 1]
    (graph,) = (tmp_path / "cache").rglob("*.onnx")
    graph.write_bytes(graph.read_bytes()[:-100])
    assert [num_written_after_a_start() for _ in range(2)] == [2, 2]
    os.utime(tmp_path / "model.safetensors", ns=(1, 1))
    assert num_written_after_a_start() == 3


def test_onnx_runtime_is_told_not_to_report_before_it_is_imported():
    script = """
import os, sys
def note(event, what):
    if event == "import" and what[0] == "onnxruntime":
        print(os.environ["ORT_DISABLE_TELEMETRY"])  # Without it, this ends the import.
sys.addaudithook(note)
from kvpack.machine import import_onnxruntime
import kvpack.search.models
import_onnxruntime()
print("torch" in sys.modules)
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
    assert output.split() == ["1", "False"]

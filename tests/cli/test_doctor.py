import json

import pytest

import kvpack
from kvpack.attention import paged
from kvpack.doctor import checkup


@pytest.fixture
def tiny_shape(monkeypatch):
    monkeypatch.setitem(checkup.SHAPES, "tiny", ("qwen3", 2, 32, 32, 4, 2, 32, 256, True))


def test_it_checks_builds_asks_and_times(run):
    result = run("doctor", "--dtype", "float32")
    assert result.status == 0
    assert all(words in result.out for words in ("torch 2", "off the reference", "Answer", "for stock", "passed"))


def test_random_weights_need_no_model(run, tiny_shape, kernels, monkeypatch):
    monkeypatch.setenv("KVPACK_MODEL", "/nowhere")
    found = json.loads(run("doctor", "--random", "tiny", "--dtype", "bfloat16", "--json").out)
    assert 0 < found["kernel_error"] < 0.01 and (found["problems"], found["answer"]) == ([], None)
    assert "qwen3-4b" in run("doctor", "--random", "huge").err


def test_options_that_would_have_no_effect_are_refused(run, tiny_shape, model_folder):
    result = run("doctor", "--random", "tiny", "--quantize", "4")
    assert result.status == 2 and "Leave out --quantize" in result.err
    with pytest.raises(kvpack.OptionError, match="device"):
        kvpack.check_model(model_folder, device="cpu")


def test_a_wrong_kernel_fails_it(run, monkeypatch):
    attend = paged.attend
    monkeypatch.setattr(paged, "attend", lambda q, *others: attend(1.02 * q, *others))
    result = run("doctor", "--dtype", "float32")
    assert result.status == 1 and "from the reference" in result.err and "from the stock model" in result.err

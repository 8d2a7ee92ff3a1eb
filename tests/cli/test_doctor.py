import json

import pytest
import torch

import kvpack
from kvpack.attention import paged
from kvpack.doctor import checkup, shapes


@pytest.fixture
def tiny_shape(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "tiny", ("qwen3", 2, 32, 32, 4, 2, 32, 256, True))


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


def test_it_times_a_batch_and_a_graph_beside_stock(run, tiny_shape, monkeypatch):
    """torch's attention stands in for the Triton kernel, whose interpreter would take minutes."""
    timings = checkup._timings
    monkeypatch.setattr(checkup, "_timings", lambda *own, has_graph: timings(*own, has_graph=True))
    found = kvpack.check_up(shape="tiny", tokens=1500, dtype="float32")
    assert found.problems == () and 1500 <= found.tokens < 1564 and found.batch_sizes == {"pack": 64, "stock": 64}
    assert found.tokens_per_second.keys() == {"pack", "stock", "limit", "pack graph", "limit graph"}
    assert found.cache_bytes["stock"] == found.tokens * 2 * 2 * 2 * 32 * 4 > 10 * found.cache_bytes["pack"]
    assert "room for a document" in run("doctor", "--random", "tiny", "--tokens", "50000").err


def test_a_build_that_is_worse_than_the_cpus_fails_it(monkeypatch):
    build, ratios = checkup.build, iter([0.3, 0.02])
    monkeypatch.setattr(checkup, "build", lambda *own, ratio: build(*own, ratio=next(ratios), effort="fast"))
    assert checkup._build_error(torch.device("cpu")) > checkup._BUILD_LIMIT

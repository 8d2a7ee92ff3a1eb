"""Builds on a pretended GPU, which computes on the CPU but refuses to mix devices where CUDA does."""

from dataclasses import replace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import kvpack
from kvpack.compact import calibration, probing, settings
from tests.tiny import QUESTIONS, TEXT, tiny_model

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def device_of(tensor):
    return vars(tensor).get("pretended", CPU)


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value in ("cpu", "cuda", "cuda:0"))


class PretendedGPU(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in ("device", "is_cuda", "is_cpu") and args and isinstance(args[0], Tensor):
            own = device_of(args[0])
            return {"device": own, "is_cuda": own == GPU, "is_cpu": own == CPU}[name]
        if name == "device":
            return function(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        named = [torch.device(each) for each in leaves if is_device(each)]
        if named or name in ("to", "cpu", "type_as"):
            device = CPU if name == "cpu" else named[0] if named else device_of(tensors[-1])
        else:
            device = GPU if GPU in map(device_of, tensors) else CPU
            if name in ("__getitem__", "__setitem__"):  # Indices may be on the CPU, but only there for its tensors.
                tensors = [args[0], *(each for each in args[2:] if isinstance(each, Tensor))]
            strays = [each for each in tensors if each.dim() and device_of(each) != device]
            assert not strays or name == "copy_", f"{name} got tensors on two devices"
        assert device == CPU or name not in ("numpy", "__array__"), "NumPy got a tensor on the GPU"
        assert device == CPU or kwargs.get("generator") is None, f"{name} got the CPU's generator"

        args, kwargs = tree_map(lambda each: CPU if is_device(each) else each, (args, kwargs))
        result = function(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor", "asarray") and result is args[0] and device_of(result) != device:
            result = result.clone()
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and name != "copy_":
                each.pretended = device
        return result


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setenv("KVPACK_KERNELS", "gpu")
    monkeypatch.setattr(probing, "require_memory", lambda *arguments: None)

    def moved(model):
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.pretended = GPU
        return model

    with PretendedGPU():
        yield moved


def test_the_pretended_gpu_refuses_what_cuda_does(on_gpu):
    here, there = torch.arange(3), torch.arange(3, device=GPU)
    assert (there[here] + here[0]).device == here.to(GPU).device == GPU and there.cpu().device == here.device == CPU
    for mistake in (lambda: here + there, lambda: here[there], lambda: there.index_select(0, here), there.numpy):
        with pytest.raises(AssertionError):
            mistake()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"ratio": 0.03, "bits": 4}),
        ("gemma2", {"keep_recent": 9, "questions": QUESTIONS}),
        ("llama", {"effort": "best", "portable": True}),
    ],
    ids=["clustered and coded", "sliding", "distilled"],
)
def test_a_pack_is_built_extended_and_evaluated(on_gpu, tokenizer, monkeypatch, family, options):
    quick = {"num_sampled": 4, "num_checks": 4, "num_held_back": 2, "refine_steps": 2, "distil_steps": 2}
    monkeypatch.setitem(settings.EFFORTS, "best", replace(settings.EFFORTS["best"], **quick))
    monkeypatch.setattr(settings, "_BEST", settings.EFFORTS["best"])
    model = on_gpu(tiny_model(family))
    pack = kvpack.build(model, tokenizer, TEXT, **options).append(model, tokenizer, " It rains.")
    assert kvpack.evaluate(model, tokenizer, pack, QUESTIONS[:1]).packs[0].kl > 0


@pytest.mark.slow
def test_a_conversation_is_compacted(on_gpu, pack, tokenizer):
    chat = kvpack.Session(pack, on_gpu(tiny_model()), tokenizer).chat(max_live_tokens=64, effort="fast")
    for question in QUESTIONS * 2:
        chat.ask(question, max_new_tokens=4)
    assert chat._history.num_compacted_exchanges


@pytest.mark.slow
def test_a_predictor_is_learnt_and_used(on_gpu, tokenizer, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(calibration, "TEXT_TOKENS", (100, 100, 100))
    monkeypatch.setattr(calibration, "FEWEST_TOKENS", 300)
    monkeypatch.setattr(calibration, "_EFFORT", settings.EFFORTS["fast"])
    monkeypatch.setattr(calibration, "_TRIAL_PROBES", 2)
    monkeypatch.setattr(calibration, "_TRIAL_NOISE", 100)
    monkeypatch.setattr(settings, "_PREDICTED_ABOVE", {"fast": 50, "standard": 50})
    model, stages = on_gpu(tiny_model().bfloat16()), set()
    kvpack.calibrate(model, tokenizer, TEXT * 3)
    kvpack.build(model, tokenizer, TEXT, progress=lambda stage, *_: stages.add(stage))
    assert "Predicting more queries" in stages

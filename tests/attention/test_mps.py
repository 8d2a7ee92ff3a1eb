"""Check each operation of the GPU's path against torch's own list of what MPS can run. The operations run on a CPU."""

import functools
import importlib.util
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

import kvpack
from tests.engines import test_hybrids
from tests.tiny import QUESTIONS, TEXT, tiny_model

pytestmark = pytest.mark.slow

PACKAGE = str(Path(kvpack.__file__).parent)
# These functions keep their float64 tensors on the CPU, whatever the model's device.
ON_THE_CPU = {"feedback_of", "Rotation.of", "Rotation.move", "BatchContexts.angles.<locals>.make", "_find_rotations"}
# The model's own scaled_dot_product_attention, which takes another kernel on each device.
CHOSEN_BY_DEVICE = "_scaled_dot_product_flash_attention_for_cpu"


@functools.cache
def declarations():
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    loaded = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {each["func"].partition("(")[0]: each for each in loaded}


@functools.cache
def runs_on_mps(name):
    """An operation that the list does not have raises, so that none goes unchecked."""
    own = declarations()[name]
    keys = {key.strip() for keys in own.get("dispatch", ()) for key in keys.split(",")}
    if "MPS" in keys or any(key.startswith("Composite") and "Nested" not in key for key in keys):
        return True
    if "structured_delegate" in own:
        return runs_on_mps(own["structured_delegate"])
    return not keys and "ufunc_inner_loop" not in own  # Without any kernel named, it is made of other operations.


class Faults(TorchDispatchMode):
    """Collects what MPS could not run, each with the function of kvpack that led to it."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name = operation.name().removeprefix("aten::")
        is_missing = operation.namespace == "aten" and not runs_on_mps(name)
        if is_missing and (name != CHOSEN_BY_DEVICE or caller() == "_attend_fused"):
            self.found.add(f"{name} in {caller()}")
        if has_float64((args, result)) and caller() not in ON_THE_CPU:
            self.found.add(f"float64 in {caller()}")
        return result


def has_float64(value):
    if isinstance(value, list | tuple):
        return any(map(has_float64, value))
    return getattr(value, "dtype", None) is torch.float64


def caller():
    frame = sys._getframe()
    while frame.f_back and not (frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name[0] != "<"):
        frame = frame.f_back
    return frame.f_code.co_qualname


@pytest.fixture(autouse=True)
def faults(monkeypatch):
    monkeypatch.setenv("KVPACK_KERNELS", "gpu")
    return Faults()


def test_the_check_finds_a_missing_kernel_and_float64(faults):
    with faults:
        torch.eye(2).add(1).view(-1).index_select(0, torch.tensor([0]))
        assert not faults.found
        torch.geqrf(torch.eye(2)), torch.ones(1).double()
    assert {each.split()[0] for each in faults.found} == {"geqrf", "float64"}


@pytest.mark.parametrize(
    "options",
    [
        {"effort": "fast"},
        {"effort": "standard"},
        {"effort": "best"},
        {"effort": "fast", "ratio": 0.03, "bits": 4},
        {"effort": "fast", "portable": True},
        {"effort": "fast", "ratio": None, "min_fidelity": 0.5},
    ],
    ids=str,
)
def test_building(faults, model, tokenizer, options):
    with faults:
        kvpack.build(model, tokenizer, TEXT, **{"ratio": 0.1, **options})
    assert not faults.found


@pytest.mark.parametrize(
    ("family", "bits"),
    [
        ("llama", 16),
        ("llama", 8),
        ("gemma2", 16),
        ("gpt_oss", 4),
        pytest.param("lfm2", 16, marks=test_hybrids.needs_newest),
    ],
)
def test_answering(faults, tokenizer, family, bits):
    model = tiny_model(family, **test_hybrids.HYBRIDS.get(family, {})).bfloat16()
    sampling = {"temperature": 0.7, "top_p": 0.9, "seed": 0, "presence_penalty": 1.0, "max_new_tokens": 3}
    with faults:
        pack = kvpack.build(model, tokenizer, TEXT, ratio=0.3, bits=bits, effort="fast", part_tokens=128)
        session = kvpack.Session(pack, model, tokenizer)
        session.ask_many(QUESTIONS, top_k=2, **sampling)
        session.ask("Who is the captain? " * 15, top_k=1, max_new_tokens=3)
        if importlib.util.find_spec("llguidance"):
            session.ask(QUESTIONS[0], json_schema={"type": "boolean"}, max_new_tokens=3)
        model.generate(**session.prepare(QUESTIONS[0]), num_beams=2, max_new_tokens=3)
        chat = kvpack.Session(pack, model, tokenizer).chat(max_live_tokens=64)
        for question in QUESTIONS:
            chat.ask(question, max_new_tokens=3)
    assert not faults.found


def test_appending_and_evaluating(faults, model, tokenizer, pack):
    with faults:
        kvpack.evaluate(model, tokenizer, pack.append(model, tokenizer, " Dogs travel free."), QUESTIONS[:1])
    assert not faults.found

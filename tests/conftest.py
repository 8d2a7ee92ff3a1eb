import os
import sys
import tempfile
from typing import NamedTuple

os.environ["TRITON_INTERPRET"] = "1"  # The GPU's kernel then runs on a CPU. Triton reads this when it is imported.

import pytest
from huggingface_hub import constants
from hypothesis import settings

import kvpack
from kvpack.cli import main
from kvpack.engines.gguf import names
from tests.tiny import TEXT, tiny_model, tiny_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ["KVPACK_RETRIEVER"] = "words"  # The search by meaning downloads models. Its own tests ask for it.
_STATE = tempfile.TemporaryDirectory()  # For the key that seals the ledgers.
os.environ["XDG_STATE_HOME"] = _STATE.name
os.environ["KVPACK_KEEP_WARM"] = "0"  # No command leaves a process behind, but in the tests of that.
os.environ["XDG_RUNTIME_DIR"] = _STATE.name  # Nor does one stop the developer's own warm process.
# Tests neither see the user's Ollama models nor fill the user's cache with tokenizers.
names.OLLAMA_STORES = ()
os.environ["OLLAMA_MODELS"] = _STATE.name
os.environ.setdefault("HF_HOME", constants.HF_HOME)
os.environ["XDG_CACHE_HOME"] = _STATE.name


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(params=["auto", "gpu"], ids=["cpu path", "gpu path"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("KVPACK_KERNELS", request.param)


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def stock():
    """The same weights as model, never touched by kvpack."""
    return tiny_model()


@pytest.fixture(scope="session")
def exact(tokenizer):
    return kvpack.build(tiny_model(), tokenizer, TEXT, ratio=1, bits=32)


@pytest.fixture(scope="session")
def pack(tokenizer):
    return kvpack.build(tiny_model(), tokenizer, TEXT, ratio=0.2, name="ferry.txt")


@pytest.fixture
def pack_path(pack, tmp_path):
    pack.save(tmp_path / "ferry.safetensors")
    return tmp_path / "ferry.safetensors"


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(monkeypatch, capsys, tmp_path, model_folder):
    """Runs the command line in a folder that holds doc.txt, with the tiny model as the default."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVPACK_MODEL", str(model_folder))
    (tmp_path / "doc.txt").write_text(TEXT)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvpack", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return Result(stopped.value.code or 0, *capsys.readouterr())

    return run

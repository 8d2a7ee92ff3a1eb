"""Names of GGUF models, against a store laid out as Ollama's and a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

import kvpack
from kvpack.engines.gguf import names
from kvpack.engines.gguf.names import is_gguf, locate
from tests.engines.llama_server import write_gguf
from tests.tiny import tiny_model, tiny_tokenizer

COMMIT = "c" * 40
QUESTION = ("ask", "doc.txt.safetensors", "Who is the captain?", "--max-new-tokens", "2")


@pytest.fixture
def pull(monkeypatch, tmp_path, model, tokenizer):
    """Puts a model in Ollama's store, with these layers beside its GGUF."""
    monkeypatch.setenv("OLLAMA_MODELS", f'"{(store := tmp_path / "ollama")}"')
    (store / "blobs").mkdir(parents=True)

    def pull(place="registry.ollama.ai/library/tiny/latest", **layers):
        usual = {"config": b"{}", "model": write_gguf(model, tokenizer, tmp_path / "m.gguf").read_bytes()}
        listed = []
        for kind, data in (usual | layers).items():
            if data is not None:
                (store / "blobs" / f"sha256-{(digest := hashlib.sha256(data).hexdigest())}").write_bytes(data)
                listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (manifest := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "config": listed[0], "layers": listed[1:]}))
        return manifest

    return pull


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Every repository has the files of `hub.files`. `hub.asked` has the paths that were requested."""
    hub = SimpleNamespace(files={}, asked=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.asked.append(path := urlsplit(self.path).path)
            listed = [{"rfilename": name, "size": len(data)} for name, data in hub.files.items()]
            info = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": listed}).encode()
            data = info if path.startswith("/api/models") else hub.files.get(path.partition(f"/{COMMIT}/")[2], b"")
            self.send_response(200 if data and hub.files else 404)
            headers = {"Content-Length": len(data), "ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": COMMIT}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        huggingface_hub.close_session()
        yield hub
        server.shutdown()
    huggingface_hub.close_session()


def test_which_names_are_ggufs(pull, hub, tmp_path):
    pull(), pull("registry.ollama.ai/me/own/latest"), pull("registry.ollama.ai/library/gpt2/latest")
    (tmp_path / "hub/models--gpt2/snapshots" / COMMIT).mkdir(parents=True)
    (tmp_path / "folder.gguf").mkdir()
    ggufs = ["tiny", "TINY", "me/own", "qwen3:8b", "gpt2:latest", "hf.co/a/b", "a/b:Q4_K_M", "a/b-GGUF", "./gone.gguf"]
    others = [None, "gpt2", "absent", "a/b", "a/b/c", "../tiny", r"C:\models\a", str(tmp_path / "folder.gguf")]
    assert [name for name in ggufs + others if is_gguf(name)] == ggufs and not hub.asked


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("llama3.2", "registry.ollama.ai/library/llama3.2/latest"),
        ("Qwen3:8B", "registry.ollama.ai/library/qwen3/8b"),
        ("me/own:v1", "registry.ollama.ai/me/own/v1"),
        ("hf.co/Owner/Repo-GGUF:q4_k_m", "hf.co/Owner/Repo-GGUF/Q4_K_M"),
        ("localhost:5000/me/own", "localhost:5000/me/own/latest"),
    ],
)
def test_a_name_leads_to_ollamas_blob(name, place, pull, monkeypatch, tmp_path):
    pull(place, projector=b"pictures")
    assert locate(name, None).paths[0].read_bytes() == (tmp_path / "m.gguf").read_bytes()
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setattr(names, "OLLAMA_STORES", (str(tmp_path / "empty"), str(tmp_path / "ollama")))
    assert locate(locate(name, None).name, None).paths[0].parent == tmp_path / "ollama/blobs"


def test_a_missing_tag_is_answered_with_those_that_were_pulled(pull, hub, run):
    pull("registry.ollama.ai/library/tiny/1b"), pull("registry.ollama.ai/library/tiny/8B")
    for name in ("tiny", "tiny:70b"):
        assert "Ollama has tiny:1b, tiny:8B, but no" in run("build", "doc.txt", "-m", name).err
    assert not hub.asked


def test_a_pack_finds_its_ollama_model_again(pull, run, tmp_path):
    manifest = pull()
    assert run("models", "tiny").status == run("build", "doc.txt", "-m", "tiny", "--effort", "fast").status == 0
    assert kvpack.load("doc.txt.safetensors").header.model.name == "tiny:latest" and run(*QUESTION).status == 0
    pull(model=write_gguf(tiny_model(seed=1), tiny_tokenizer(), tmp_path / "newer.gguf").read_bytes())
    assert "other weights" in run(*QUESTION).err
    manifest.unlink()
    assert "ollama pull tiny:latest" in run(*QUESTION).err


def test_ollama_models_that_would_run_wrongly_are_refused(pull, model, tmp_path):
    bare = write_gguf(model, tiny_tokenizer(None), tmp_path / "bare.gguf").read_bytes()
    for layers, cause in (
        ({"adapter": b"lora"}, "adapter"),
        ({"model": None, "tensor": b"mlx"}, "keeps no GGUF"),
        ({"model": bare, "template": b"[INST] {{ .Prompt }} [/INST]"}, "Ollama's own language"),
        ({"model": bare, "config": b'{"renderer": "qwen3-coder"}'}, "Ollama's own language"),
    ):
        pull(**layers)
        with pytest.raises(kvpack.ModelError, match=cause):
            kvpack.load_model("tiny")
    manifest = pull(model=bare, template=b"{{ .Prompt }}")
    assert kvpack.load_model("tiny")[1].chat_template is None
    for options in ({"quantize": 8}, {"adapter": "lora"}, {"revision": "v2"}):
        with pytest.raises(kvpack.OptionError, match="Leave out"):
            kvpack.load_model("tiny:latest", **options)
    manifest.write_text("{")
    with pytest.raises(kvpack.ModelError, match="ollama pull tiny"):
        kvpack.load_model("tiny")


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        ("m-BF16 m-F16", ":f16", "m-F16"),
        ("m-IQ4_K m-Q4_K_M m.Q4_K", ":Q4_K", "m.Q4_K"),
        ("a/mmproj-Q8_0 a/mtp-Q8_0 m-Q8_0", ":Q8_0", "m-Q8_0"),
        ("Q8_0/m-Q8_0-00001-of-00002 Q8_0/m-Q8_0-00002-of-00002", ":Q8_0", None),
        ("m-F16 m-Q4_K_M m-Q8_0", "", "m-Q4_K_M"),
        ("m-F16 m-Q8_0", "", "m-Q8_0"),
        ("imatrix m-F16 m-Q2_K", "", "m-F16"),
    ],
)
def test_a_file_is_chosen_as_by_llama_cpp(files, tag, chosen, hub):
    hub.files = {f"{each}.gguf": b"GGUF" for each in files.split()}
    located = locate(f"a/b-GGUF{tag}", None)
    assert [file.removesuffix(".gguf") for file, _ in located.on_hub] == (chosen or files).split()
    assert locate(located.name, None) == located


def test_a_download_is_named_first_and_made_once(hub, run, model, tokenizer, tmp_path):
    write_gguf(model, tokenizer, tmp_path / "m-F32.gguf", split=15)
    hub.files = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    assert "m-F32-00001-of-00002.gguf" in run("build", "doc.txt", "-m", "a/b:Q9").err
    assert kvpack.check_model("a/b:F32").num_weights == model.num_parameters()
    assert run("build", "doc.txt", "-m", "a/b:F32", "--dry-run").status == 0 and not (tmp_path / "hub").exists()
    built = run("build", "doc.txt", "-m", "a/b:F32", "--effort", "fast")
    assert built.status == 0 and "Downloading m-F32-00001-of-00002.gguf and 1 more" in built.err
    own, hub.files, hub.asked = kvpack.load("doc.txt.safetensors").header.model, {}, []
    assert (own.name, own.revision) == ("a/b:F32", COMMIT)
    assert run(*QUESTION).status == run(*QUESTION, "-m", "a/b:f32").status == 0 and not hub.asked
    assert "ollama pull c/d:latest" in run("build", "doc.txt", "-m", "c/d:latest").err

"""Run a small BERT or RoBERTa model in ONNX Runtime, with 8-bit weights, straight from its safetensors file.

On a CPU this is nearly twice as fast as torch in float32, and a search starts without the seconds that torch takes to
import. Not all of the search's models are published as ONNX, so the graph is written here, once, and kept in the
user's cache folder.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Encoding, Tokenizer

from kvpack.machine import cache_folder, import_onnxruntime, num_threads, write_whole

_LARGEST_CODE = 63  # With 127, the sum of two products would overflow the 16 bits that AVX2 gives it.
_GRAPH_VERSION = 1  # Raise it with any change to the graph, so that cached ones are written again.
Floats = NDArray[np.float32]


class Encoder:
    """Threads may share it. Texts run one at a time, so that a result never depends on the other texts of a batch."""

    def __init__(self, path_of: Callable[[str], str], max_tokens: int) -> None:
        """path_of gives the path of each of the model's files, by the file's name."""
        self._config = json.loads(Path(path_of("config.json")).read_bytes())
        self.tokenizer = Tokenizer.from_file(path_of("tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(max_tokens)
        self.tokenizer.encode_special_tokens = True  # A "</s>" in a user's text is text.
        self._file = safe_open(weights := Path(path_of("model.safetensors")), "np")
        self._names = {name.removeprefix("roberta.").removeprefix("bert."): name for name in self._file.keys()}  # noqa: SIM118
        self.is_bert: bool = self._config["model_type"] == "bert"
        # RoBERTa counts positions from behind its padding token's id.
        first = 0 if self.is_bert else self._config["pad_token_id"] + 1
        self._positions = self._weight("embeddings.position_embeddings.weight")[first:]
        self._types = self._weight("embeddings.token_type_embeddings.weight")
        # The table of words is most of a multilingual model. It stays in the file, and only the rows in use are read.
        self._words = self._file.get_slice(self._names["embeddings.word_embeddings.weight"])
        self._session = self._cached_session(weights)

    def __call__(self, text: str, second: str | None = None) -> tuple[Floats, Encoding]:
        """The last layer's states [tokens, D] for a text or a pair of texts, and their tokens."""
        tokens = self.tokenizer.encode(text, second)
        embeddings = np.concatenate([self._words[each : each + 1] for each in tokens.ids])
        embeddings += self._positions[: len(embeddings)] + self._types.take(tokens.type_ids, axis=0, mode="clip")
        return self._session.run(None, {"embeddings": embeddings[None]})[0][0], tokens

    def head(self, name: str, states: Floats) -> Floats:
        """Apply one of the linear layers that follow the encoder."""
        return states @ self._weight(f"{name}.weight").T + self._weight(f"{name}.bias")

    def _weight(self, name: str) -> Floats:
        return self._file.get_tensor(self._names[name])

    def _cached_session(self, weights: Path) -> Any:
        """In the hub's cache, the path of the weights has their commit."""
        status = weights.stat()
        key = repr((_GRAPH_VERSION, str(weights.absolute()), status.st_size, status.st_mtime_ns, self._config))
        path = cache_folder() / "search" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.onnx"
        with suppress(Exception):  # It is missing or damaged. ONNX Runtime's errors have no narrower base class.
            return _session(str(path))
        graph = self._graph()
        with suppress(OSError):  # Without a cache, each start only takes longer.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, graph)
        return _session(graph)

    def _graph(self) -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        nodes, constants = list[Any](), list[Any]()

        def node(kind: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
            """Add an operation on earlier results and on constants. Returns the name of its result."""
            names = []
            for each in inputs:
                if not isinstance(each, str):
                    constants.append(numpy_helper.from_array(each, f"constant {len(constants)}"))
                names.append(each if isinstance(each, str) else constants[-1].name)
            nodes.append(helper.make_node(kind, names, [f"result {len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        def linear(x: str, name: str) -> str:
            weight, bias = self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
            scales = np.abs(weight).max(axis=1).clip(1e-12) / _LARGEST_CODE
            codes, zeros = np.rint(weight / scales[:, None]).astype(np.int8), np.zeros(len(scales), np.int8)
            return node("DynamicQuantizeMatMul", x, codes.T, scales, zeros, bias, domain="com.microsoft")

        def norm(x: str, name: str) -> str:
            gain, bias = self._weight(f"{name}.LayerNorm.weight"), self._weight(f"{name}.LayerNorm.bias")
            return node("LayerNormalization", x, gain, bias, epsilon=self._config["layer_norm_eps"])

        x = norm("embeddings", "embeddings")
        for layer in (f"encoder.layer.{number}" for number in range(self._config["num_hidden_layers"])):
            q, k, v = (linear(x, f"{layer}.attention.self.{each}") for each in ("query", "key", "value"))
            y = node(
                "MultiHeadAttention", q, k, v, num_heads=self._config["num_attention_heads"], domain="com.microsoft"
            )
            x = norm(node("Add", x, linear(y, f"{layer}.attention.output.dense")), f"{layer}.attention.output")
            y = node("Gelu", linear(x, f"{layer}.intermediate.dense"), domain="com.microsoft")
            x = norm(node("Add", x, linear(y, f"{layer}.output.dense")), f"{layer}.output")

        shape = [1, "tokens", self._config["hidden_size"]]
        ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("embeddings", x))
        versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(
            helper.make_graph(nodes, "bert", *ends, constants), ir_version=8, opset_imports=versions
        )
        return bytes(model.SerializeToString())


def _session(graph: str | bytes) -> Any:
    """graph is a file's path, or its contents."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    # Higher levels fuse the sums with the norms, into a kernel that is four times slower than the two apart.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = num_threads()
    # Threads that wait by spinning would take cores from the language model, which runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

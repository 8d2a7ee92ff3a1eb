"""Is the running model the pack's own? Slots fit any model of the same shape, which would then answer wrongly.

Every engine describes its model as a `ModelIdentity`, by the hashes and samples that are taken here, and
one comparison in kvpack.format sets that against the pack's. This needs no torch.
"""

import hashlib
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from ml_dtypes import bfloat16

from kvpack.engines.gguf.names import locate_file
from kvpack.engines.models import FAMILIES, GGUF, local_file
from kvpack.engines.prompt import fast_tokenizer
from kvpack.engines.tokenizer import Tokenizer
from kvpack.errors import ModelError, ModelMismatchError, PackError
from kvpack.format.header import ModelIdentity, model_difference
from kvpack.format.slots import Floats, Integers
from kvpack.machine import cache_folder, write_whole

EMBEDDING = "model.embed_tokens.weight"
_SAMPLES_PER_TENSOR = 16
_SAMPLE_STRIDE = 2_654_435_761  # A large prime spreads the samples over rows and columns alike.
_TOKENIZER_SAMPLE = " The café's 12,345 prices—\n\n\tUP 6% 价格 Цена ﬁx 🙂  end"

_vocabulary_hashes: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()


class Weight(NamedTuple):
    """One tensor of a checkpoint, in any format."""

    shape: tuple[int, ...]
    bits: int
    """About how many bits a number has."""
    sample: Callable[[Integers], Floats]
    """The numbers at these places of the flattened weight, in transformers' order."""


def sample_places(size: int) -> Integers:
    return np.arange(1, _SAMPLES_PER_TENSOR + 1) * _SAMPLE_STRIDE % size


def weight_label(name: str, shape: tuple[int, ...]) -> str:
    return f"{name} {','.join(map(str, shape))}"


def json_hash(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def tokenizer_hash(tokenizer: Any) -> str:
    size, vocabulary = _vocabulary_hashes.get(tokenizer, (None, ""))
    if size != len(tokenizer):
        size = len(tokenizer)
        vocabulary = json_hash(tokenizer.convert_ids_to_tokens(list(range(size))))
        _vocabulary_hashes[tokenizer] = size, vocabulary
    return json_hash([vocabulary, tokenizer.encode(_TOKENIZER_SAMPLE), tokenizer.chat_template])


def identify_checkpoint(base: ModelIdentity, weights: Mapping[str, Weight]) -> ModelIdentity:
    """base, with the layout and samples of these weights, which have their names in transformers.

    A quantised checkpoint keeps base's samples if rounding explains the difference. Norms are never quantised, and so
    still tell most fine-tunes apart. If base is a GGUF, its own samples are rounded, and only the same weights pass.
    """
    tied = {"lm_head.weight": weights[EMBEDDING]} if EMBEDDING in weights else {}
    labelled = dict(sorted((weight_label(name, each.shape), each) for name, each in {**tied, **weights}.items()))
    if (layout := json_hash(list(labelled))) != base.weight_layout:
        return msgspec.structs.replace(base, weight_layout=layout)
    samples = np.array([each.sample(sample_places(math.prod(each.shape))) for each in labelled.values()])
    expected = np.frombuffer(base.weight_samples, bfloat16).astype(np.float32).reshape(samples.shape)
    errors = np.square(samples - expected).sum(axis=1) / (np.square(expected).sum(axis=1) + 1e-12)
    by_kind: dict[tuple[int, int], list[float]] = {}
    for weight, error in zip(labelled.values(), errors, strict=True):
        by_kind.setdefault((len(weight.shape), min(weight.bits, 16)), []).append(error)
    is_rounding = all(np.sqrt(np.mean(each)) <= rounding_error(bits) for (_, bits), each in by_kind.items())
    if is_rounding and base.quantization != GGUF:
        return base
    return msgspec.structs.replace(base, weight_samples=samples.astype(bfloat16).tobytes())


def rounding_error(bits: int) -> float:
    """The most that storing weights in so many bits moves them, as a share of their size."""
    # bfloat16 alone moves a weight by up to 0.4%. Rounding to a range of six deviations errs by 1.7 / 2^bits, and three
    # times that leaves room for outliers.
    return 0.006 + min(5 / 2**bits, 0.7)


def check_checkpoint(own: ModelIdentity, weights: Mapping[str, Weight], name: str) -> None:
    """For engines that do not run a transformers model, whose weights are all that can be read from them."""
    found = identify_checkpoint(msgspec.structs.replace(own, name=name, revision=None), weights)
    if model_difference(own, found):
        raise mismatch(
            own, name, "other weights" if found.weight_layout == own.weight_layout else "other layers or sizes"
        )


def mismatch(own: ModelIdentity, name: str, what: str) -> ModelMismatchError:
    wanted = "that very GGUF" if own.quantization == GGUF else "weights of that model"
    return ModelMismatchError(
        f"This pack was built with {own.label}, and {name} has {what}. Use {wanted}, or rebuild the pack with this "
        f"model: kvpack build PACK -m {name}"
    )


def has_scaled_positions(own: ModelIdentity) -> bool:
    """Llama 3's scaling does not count: it only changes the frequencies, which a pack stores."""
    return own.attention.get("rope_type", "llama3") != "llama3"


def check_design(own: ModelIdentity, engine: str) -> None:
    """Refuse the pack of a model that only transformers can run."""
    if own.family not in FAMILIES:
        raise ModelError(
            f"{engine} reads packs of {', '.join(FAMILIES)} models, and this is {own.family}. Use transformers."
        )
    if any(own.windows) or own.adapter or has_scaled_positions(own) or own.quantization not in (None, "8", "4", GGUF):
        raise ModelError(
            f"{engine} cannot read the pack of a model with sliding layers, an adapter, scaled positions or a "
            "quantised checkpoint. Use transformers."
        )


def check_tokens(token_ids: Sequence[int], vocabulary_size: int) -> None:
    if max(token_ids, default=0) >= vocabulary_size:
        raise PackError("This pack holds a token that its model does not have. Rebuild it from its document.")


def own_tokenizer(own: ModelIdentity, place: Path) -> Tokenizer:
    """The tokenizer that the pack was built with. place is the folder of the weights that will run, or their GGUF.

    Making one takes seconds, so it is kept in the user's cache folder, usually by the build.
    """
    weights: list[tuple[str, str | None]] = [(str(place), None)]
    original = [(own.name, own.revision)] if own.name and own.quantization != GGUF else []
    # A GGUF has only an outline of the original tokenizer, so it comes last.
    sources = [*original, (str(place.parent), None), *weights] if original and place.is_file() else weights + original
    present = [(name, revision, file) for name, revision in sources if (file := tokenizer_file(name, revision))]
    for _, _, file in present:
        try:
            return Tokenizer.from_text(_kept_at(own.tokenizer, file).read_text("utf-8"))
        except Exception:  # For a damaged file, tokenizers raises nothing more specific.
            with suppress(OSError):
                _kept_at(own.tokenizer, file).unlink()
    for name, revision, is_local in [(*each[:2], True) for each in present] + [(*each, False) for each in original]:
        with suppress(OSError, ValueError, TypeError, ModelError):
            for tokenizer in _made_tokenizers(name, revision, is_local):
                if tokenizer_hash(tokenizer) == own.tokenizer:
                    keep_tokenizer(tokenizer, tokenizer_file(name, revision))
                    return Tokenizer.from_text(Tokenizer.text_of(tokenizer))
    if own.quantization == GGUF:
        raise mismatch(own, str(place), "another vocabulary or chat template")
    folder = place.parent if place.is_file() else place
    raise ModelError(f"Cannot get the tokenizer of {own.label}. Connect, or copy its tokenizer's files to {folder}.")


def _made_tokenizers(name: str, revision: str | None, is_local: bool) -> Iterator[Any]:
    if os.path.isfile(name):
        from kvpack.engines.gguf.files import read_table
        from kvpack.engines.gguf.vocabulary import tokenizer_of

        yield tokenizer_of(read_table(locate_file(name)))
        return
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    options = {"revision": revision, "local_files_only": is_local, "trust_remote_code": False}
    for kind in (AutoTokenizer, PreTrainedTokenizerFast):  # In Python, a pack can be built with either.
        yield fast_tokenizer(kind.from_pretrained(name, **options))


def tokenizer_file(name: str, revision: str | None) -> Path | None:
    """A file on this machine that stands for a model's tokenizer. name is a model's, or the path of a GGUF."""
    files = (local_file(name, each, revision) for each in ("tokenizer_config.json", "tokenizer.json", "tekken.json"))
    return Path(name) if os.path.isfile(name) else next(filter(None, files), None)


def keep_tokenizer(tokenizer: Any, file: Path | None) -> None:
    """Keep it for own_tokenizer, if the cache folder can be written."""
    with suppress(OSError):
        if file is None or (path := _kept_at(tokenizer_hash(tokenizer), file)).exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, Tokenizer.text_of(tokenizer).encode())


def _kept_at(own_hash: str, file: Path) -> Path:
    """The hash alone would not do: a base model and its chat model often differ only in their stop token."""
    key = json_hash([own_hash, ascii(str(file.resolve())), file.stat().st_mtime_ns])
    return cache_folder() / "tokenizers" / key

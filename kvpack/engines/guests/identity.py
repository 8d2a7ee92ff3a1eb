"""Is a guest's model the pack's own? Slots fit any model of the same shape, which would then answer wrongly."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from kvpack.engines.fingerprints import SAMPLE_STRIDE, SAMPLES_PER_TENSOR, json_hash, tokenizer_hash
from kvpack.engines.guests.attention import turned
from kvpack.engines.guests.context import Context
from kvpack.engines.guests.decoding import Decoder
from kvpack.engines.guests.layers import Weight
from kvpack.engines.llama_cpp.families import FAMILIES
from kvpack.errors import ModelError, ModelMismatchError
from kvpack.format.header import ModelIdentity

# Errors as shares of the numbers' size. bfloat16 alone moves a weight by up to 0.4%.
_EXACT = 0.006
_KEY_TOLERANCE, _FAR_POSITION = 0.03, 2000
_EMBEDDING = "model.embed_tokens.weight"


def check_design(own: ModelIdentity, engine: str) -> None:
    if own.family not in FAMILIES:
        raise ModelError(
            f"{engine} reads packs of {', '.join(FAMILIES)} models, and this is {own.family}. Use transformers."
        )
    is_scaled = own.attention.get("rope_type", "llama3") != "llama3"
    if any(own.windows) or own.adapter or is_scaled or own.quantization not in (None, "8", "4"):
        raise ModelError(
            f"{engine} cannot read the pack of a model with sliding layers, an adapter, scaled positions or a "
            "quantised checkpoint. Use transformers."
        )


def own_tokenizer(own: ModelIdentity, beside: Path) -> Any:
    """The pack's very tokenizer: from the folder of the weights, from the hub's cache, or from the pack's model."""
    import transformers

    places = [
        (str(beside), None, True),
        *((own.name, own.revision, is_local) for is_local in (True, False) if own.name),
    ]
    # AutoTokenizer imports torch, so it is asked only where the plain class gives another tokenizer.
    for kind in ("PreTrainedTokenizerFast", "AutoTokenizer"):
        for name, revision, is_local in places[not (beside / "tokenizer.json").is_file() :]:
            with suppress(OSError, ValueError, TypeError):
                options = {"revision": revision, "local_files_only": is_local, "trust_remote_code": False}
                if (
                    tokenizer_hash(tokenizer := getattr(transformers, kind).from_pretrained(name, **options))
                    == own.tokenizer
                ):
                    return tokenizer
    raise ModelError(f"Cannot get the tokenizer of {own.label}. Connect, or copy its tokenizer's files to {beside}.")


def check_weights(own: ModelIdentity, weights: dict[str, Weight], name: str) -> None:
    """Against the samples in the pack's header. Norms are never quantised, and so tell most fine-tunes apart."""
    tied = {"lm_head.weight": weights[_EMBEDDING]} if _EMBEDDING in weights else {}
    labelled = sorted((f"{key} {','.join(map(str, each.shape))}", each) for key, each in (tied | weights).items())
    if json_hash([label for label, _ in labelled]) != own.weight_layout:
        raise _mismatch(own, name, "other layers or sizes")
    expected = np.frombuffer(own.weight_samples, bfloat16).astype(np.float32).reshape(-1, SAMPLES_PER_TENSOR)
    by_kind: dict[tuple[int, int], list[float]] = {}
    for (_, weight), ours in zip(labelled, expected, strict=True):
        places = np.arange(1, SAMPLES_PER_TENSOR + 1) * SAMPLE_STRIDE % np.prod(weight.shape)
        error = np.square(weight.sample(places) - ours).sum() / (np.square(ours).sum() + 1e-12)
        by_kind.setdefault((len(weight.shape), min(weight.bits, 16)), []).append(error)
    for (_, bits), errors in by_kind.items():
        # Rounding to a range of six deviations errs by 1.7 / 2^bits. Three times that leaves room for outliers.
        if not np.sqrt(np.mean(errors)) <= _EXACT + min(5 / 2**bits, 0.7):
            raise _mismatch(own, name, "other weights")


def check_rotation(own: ModelIdentity, decoder: Decoder, start: Context, token: int, name: str) -> None:
    """A token that sees only itself has the same keys wherever it stands, but for their rotation."""
    far, (frequencies,) = min(_FAR_POSITION, start.room - 1), own.frequencies.values()
    near, moved = (
        decoder.read(start.then(decoder.nothing_read.slots(), position), [token]).slots().keys for position in (0, far)
    )
    if not np.linalg.norm(turned(np, near, frequencies, far) - moved) <= _KEY_TOLERANCE * np.linalg.norm(moved):
        raise _mismatch(own, name, "other position settings, or the pack's model was cast after loading")


def _mismatch(own: ModelIdentity, name: str, what: str) -> ModelMismatchError:
    return ModelMismatchError(
        f"This pack was built with {own.label}, and {name} has {what}. Use weights of that model, or rebuild the pack "
        "with the model behind these."
    )

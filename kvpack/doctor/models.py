"""What a model will cost, and whether it will work, from its configuration alone."""

from dataclasses import dataclass
from typing import Literal

from kvpack.engines.models import Quantize, check_quantize
from kvpack.errors import ModelError

USUAL_RATIO = 0.2
_TOKENS = 1000


@dataclass(frozen=True)
class ModelReport:
    name: str
    status: Literal["run", "tested", "untested", "refused"]
    """"run" with its real weights, of a family that is "tested" with random ones, or checked only once it is loaded."""
    num_weights: int = 0
    weight_bytes: int = 0
    """At 16 bits, or as quantised."""
    pack_bytes: int = 0
    """For a part of 1,000 tokens at ratio 0.2 and 8 bits."""
    reason: str | None = None
    """Why it is refused."""


# A test holds these to the models' configurations.
TRIED = (
    ModelReport("HuggingFaceTB/SmolLM2-135M-Instruct", "run", 134_515_008, 269_030_016, 2_448_000),
    ModelReport("HuggingFaceTB/SmolLM2-360M-Instruct", "run", 361_821_120, 723_642_240, 4_352_000),
    ModelReport("allenai/OLMo-2-0425-1B-Instruct", "run", 1_484_916_736, 2_969_833_472, 13_516_800),
    ModelReport("HuggingFaceTB/SmolLM2-1.7B-Instruct", "run", 1_711_376_384, 3_422_752_768, 20_889_600),
    ModelReport("HuggingFaceTB/SmolLM3-3B", "run", 3_075_098_624, 6_150_197_248, 7_603_200),
)


def tried_models() -> tuple[ModelReport, ...]:
    """The models that kvpack has been run with. This needs no network."""
    return TRIED


def check_model(name: str, *, revision: str | None = None, quantize: Quantize = None) -> ModelReport:
    """Only the model's configuration is downloaded."""
    bits = check_quantize(quantize)
    import torch

    from kvpack.engines.transformers.architecture import CHECKED_FAMILIES, TESTED_FAMILIES, architecture_of
    from kvpack.engines.transformers.hooks import check_attachable
    from kvpack.engines.transformers.loading import check_config, load_config
    from kvpack.engines.transformers.recurrence import state_size
    from kvpack.engines.transformers.sizes import empty_model, weight_bytes

    config = load_config(name := str(name), revision)
    try:
        check_config(config)
        check_attachable(empty := empty_model(config))
        own, state = architecture_of(config), state_size(empty)
    except ModelError as error:
        return ModelReport(name, "refused", reason=str(error))
    slots = sum(USUAL_RATIO * _TOKENS if window is None else min(_TOKENS, window - 1) for window in own.windows)
    pack_bytes = round(own.num_heads * slots * (2 * own.head_size + 8)) + 4 * state
    is_tested = own.family in TESTED_FAMILIES | CHECKED_FAMILIES
    is_tried = any(each.name == name for each in TRIED)
    sizes = empty.num_parameters(), weight_bytes(empty, torch.bfloat16, bits), pack_bytes
    return ModelReport(name, "run" if is_tried else "tested" if is_tested else "untested", *sizes)

"""What a model will cost, and whether it will work, from its configuration alone. Importing this needs no torch."""

from dataclasses import dataclass
from typing import Literal, Unpack

from kvpack.compact.settings import DEFAULT_RATIO
from kvpack.engines.models import Loading, ModelSpec, check_quantize
from kvpack.errors import ModelError, OptionError

_TOKENS = 1000


@dataclass(frozen=True)
class ModelReport:
    name: str
    status: Literal["run", "tested", "untested", "refused"]
    """A model has been "run" with its real weights, or its family is "tested" with random ones. An "untested" one is
    checked when it is loaded."""
    num_weights: int = 0
    weight_bytes: int = 0
    """At 16 bits, or as quantised."""
    pack_bytes: int = 0
    """For a part of 1,000 tokens at ratio 0.2 and 8 bits."""
    reason: str | None = None
    """Why it is refused."""


# A test holds these to the models' configurations.
_TRIED = (
    ModelReport("HuggingFaceTB/SmolLM2-135M-Instruct", "run", 134_515_008, 269_030_016, 2_448_000),
    ModelReport("HuggingFaceTB/SmolLM2-360M-Instruct", "run", 361_821_120, 723_642_240, 4_352_000),
    ModelReport("allenai/OLMo-2-0425-1B-Instruct", "run", 1_484_916_736, 2_969_833_472, 13_516_800),
    ModelReport("HuggingFaceTB/SmolLM2-1.7B-Instruct", "run", 1_711_376_384, 3_422_752_768, 20_889_600),
    ModelReport("HuggingFaceTB/SmolLM3-3B", "run", 3_075_098_624, 6_150_197_248, 7_603_200),
)


def tried_models() -> tuple[ModelReport, ...]:
    """The models that kvpack has been run with. This needs no network."""
    return _TRIED


def check_model(name: str, **loading: Unpack[Loading]) -> ModelReport:
    """Only the model's configuration is downloaded. Of the loading options, only revision and quantize count."""
    spec = ModelSpec(name := str(name), **loading)
    if unused := [each for each in spec.chosen if each not in ("revision", "quantize")]:
        raise OptionError(f"A model's report does not depend on {unused[0]}. Leave it out.")
    import torch

    from kvpack.engines.transformers.architecture import (
        CHECKED_FAMILIES,
        TESTED_FAMILIES,
        architecture_of,
        check_config,
        empty_model,
        weight_bytes,
    )
    from kvpack.engines.transformers.hooks import check_attachable
    from kvpack.engines.transformers.loading import load_config
    from kvpack.engines.transformers.recurrence import state_size

    config = load_config(name, spec.revision)
    try:
        check_config(config)
        check_attachable(empty := empty_model(config))
        own, state = architecture_of(config), state_size(empty)
    except ModelError as error:
        return ModelReport(name, "refused", reason=str(error))
    slots = sum(DEFAULT_RATIO * _TOKENS if window is None else min(_TOKENS, window - 1) for window in own.windows)
    pack_bytes = round(own.num_heads * slots * (2 * own.head_size + 8)) + 4 * state
    is_tested = own.family in TESTED_FAMILIES | CHECKED_FAMILIES
    is_tried = any(each.name == name for each in _TRIED)
    sizes = empty.num_parameters(), weight_bytes(empty, torch.bfloat16, check_quantize(spec.quantize)), pack_bytes
    return ModelReport(name, "run" if is_tried else "tested" if is_tested else "untested", *sizes)

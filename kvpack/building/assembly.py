"""Make a pack's contents from a study, and measure its fidelity as it will be stored."""

import hashlib
from itertools import accumulate
from typing import Any

import torch

from kvpack.building.compaction import compact
from kvpack.building.fidelity import fidelity_of, mean_kl
from kvpack.building.study import Study, evaluating
from kvpack.errors import ModelError
from kvpack.format.file import Contents
from kvpack.format.header import Estimate, Header, PartInfo, PrefixInfo, Settings, SourceInfo
from kvpack.format.tensors import (
    PartTensors,
    PrefixTensors,
    checksum,
    named,
    stored_floats,
    stored_integers,
    stored_slots,
)
from kvpack.progress import Progress, silent
from kvpack.runtime.placement import place


def assemble(
    study: Study,
    settings: Settings,
    *,
    name: str | None = None,
    keep_text: bool = True,
    fields: dict[str, Any] | None = None,
    progress: Progress = silent,
) -> Contents:
    document = study.document
    with evaluating(study.model):
        prefix = _prefix(study, settings.bits)
        part = _part(study, settings, keep_text, progress)
        progress("Measuring fidelity", 0, 1)
        estimate = _estimate(study, prefix, part)
        progress("Measuring fidelity", 1, 1)
    info = PartInfo(
        kind="document",
        tokens=len(document.token_ids),
        slots=len(part.bias),
        estimate=estimate,
        checksum=checksum(named(part)),
    )
    header = Header(
        model=study.identity,
        settings=settings,
        source=SourceInfo(name=name, sha256=hashlib.sha256(document.text.encode()).hexdigest(), has_text=keep_text),
        prefix=PrefixInfo(tokens=len(document.prefix_ids), checksum=checksum(named(prefix))),
        parts=(info,),
        fields=fields or {},
    )
    return Contents(header, prefix, [lambda: part])


def _prefix(study: Study, bits: int) -> PrefixTensors:
    ids = study.document.prefix_ids
    keys, values = (
        stored_floats(torch.stack([layer[:, : len(ids)].cpu() for layer in states]), bits)
        for states in (study.full.keys, study.full.values)
    )
    return PrefixTensors(keys, values, stored_integers(ids))


def _part(study: Study, settings: Settings, keep_text: bool, progress: Progress) -> PartTensors:
    document = study.document
    heads, origins = zip(*compact(study, settings, progress), strict=True)
    keys, values, bias = zip(*heads, strict=True)
    if not all(tensor.isfinite().all() for tensor in (*keys, *values, *bias)):
        raise ModelError(f"The model overflowed in {study.model.dtype} on the probes. Use bfloat16 or float32.")
    return PartTensors(
        **stored_slots(keys, values, settings.bits),
        bias=torch.cat(bias),
        origins=stored_integers(torch.cat(origins)),
        offsets=stored_integers([0, *accumulate(map(len, origins))]),
        text=torch.frombuffer(bytearray(document.text.encode()), dtype=torch.uint8) if keep_text else None,
        token_ids=stored_integers(document.token_ids) if keep_text else None,
        token_lengths=stored_integers(document.token_lengths) if keep_text else None,
    )


def _estimate(study: Study, prefix: PrefixTensors, part: PartTensors) -> Estimate:
    context = place(
        prefix,
        part,
        architecture=study.full.architecture,
        num_document_tokens=len(study.document.token_ids),
        frequencies=study.identity.frequencies,
        dtype=study.model.dtype,
    )
    kl = mean_kl(study.model, context, study.answers.held_back)
    return Estimate(
        fidelity=fidelity_of(kl, study.kl_without_document),
        kl=kl,
        kl_without_document=study.kl_without_document,
        probes=len(study.answers.held_back),
    )

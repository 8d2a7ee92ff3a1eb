"""Export a pack as a state that llama-server restores. Mistakes are refused before the model is loaded."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import msgspec

from kvpack.ask.llama_state import Manifest, manifest_path
from kvpack.ask.options import STATE_SUFFIX
from kvpack.engines.llama_server import LlamaServer
from kvpack.engines.models import FAMILIES, Loading, ModelSpec
from kvpack.errors import ExportError, OptionError
from kvpack.extras import require_extra
from kvpack.format.files import SUFFIX, StrPath, read_header
from kvpack.format.guard import Guard, check_destination
from kvpack.format.header import Header, check_identity, require_document, require_finished
from kvpack.progress import Progress, silent
from kvpack.sync.jobs import destination

# The characters that llama-server refuses in a file's name (fs_validate_filename).
_UNFIT = re.compile(r"""[\x00-\x1f\x7f-\x9f\ud800-\udfff\uff0e\u2215\u2216\ufffd\ufeff:*?"<>|\\]|\.(?=\.)|^ """)
_TRIAL_TEXT = (
    "The ferry leaves at 7:40 from pier two, and a return ticket costs 14 crowns. In fog it stays in port. " * 2
)
_UNCHECKED = "No GGUF was checked, and another model of this shape would answer wrongly. Give --server or --gguf."


@dataclass(frozen=True)
class ExportResult:
    path: Path
    cells: int
    """How many cells of the server's context the state takes."""
    notes: tuple[str, ...]


def export_file(
    pack: StrPath,
    output: StrPath | None = None,
    *,
    to: str,
    gguf: StrPath | None = None,
    server: str | None = None,
    part: int | None = None,
    model: str | None = None,
    force: bool = False,
    progress: Progress = silent,
    **loading: Unpack[Loading],
) -> ExportResult:
    """Write a portable pack as a state for the engine `to`, which is "llama.cpp", with a manifest beside it.

    gguf is the model's file, to check against the pack. server is a running llama-server that saves its slots where
    the output goes: its layout is followed, and its model is checked. The model loads on the CPU, so of the loading
    options this takes only revision and dtype.
    """
    require_extra("export", "Exporting")
    spec = ModelSpec(model, **loading)
    if others := set(spec.chosen) - {"revision", "dtype"}:
        raise OptionError(f"An export loads the model on the CPU, just as it is stored. Leave out {min(others)}.")
    if to != "llama.cpp":
        raise OptionError(f"kvpack exports to llama.cpp alone; got {to!r}. vLLM reads a pack as it is.")
    source, header = Path(pack), read_header(pack)
    _check_pack(source, header, part)
    index = part or 0
    name = source.name.removesuffix(SUFFIX) + (f".part-{index + 1}" if len(header.parts) > 1 else "") + STATE_SUFFIX
    path = destination(source.with_name(_UNFIT.sub("_", name)), output)
    _check_output(path, force)
    engine = None if server is None else LlamaServer(server)
    running = engine and Path(engine.model_path())
    weights = Path(gguf) if gguf is not None else running if running and running.is_file() else None

    from kvpack.ask.pack import load
    from kvpack.ask.parts import context_of
    from kvpack.engines.export import (
        StateLayout,
        around_question,
        as_states,
        cells_of,
        check_gguf,
        check_server,
        encode,
        stand_ins,
    )
    from kvpack.engines.prompt import Prompt
    from kvpack.engines.transformers.identity import identify
    from kvpack.engines.transformers.placement import prefix_of

    opened = load(source)
    header, chosen = opened.header, opened.parts[index]
    loaded, tokenizer = opened.load_model(
        model, revision=spec.revision, device="cpu", dtype=spec.dtype, quantize="none", progress=progress
    )
    check_identity(header.model, identify(loaded, tokenizer))
    prompt = Prompt(tokenizer, header.settings.system, header.settings.template_args)
    context = context_of(chosen, loaded)
    layout, notes = StateLayout(), [] if weights or engine else [_UNCHECKED]
    if weights is not None:
        progress(f"Checking {weights.name}", 0, 0)
        notes += check_gguf(weights, loaded, tokenizer, header.model)
    if engine is not None:
        layout, more = check_server(
            engine, path.parent, loaded, header.model, opened.prefix_ids[:32] + prompt.text(_TRIAL_TEXT)
        )
        notes += more
    prefix_keys, prefix_values = prefix_of(opened._contents, loaded)
    cells = cells_of(opened._contents, index, (prefix_keys.numpy(), prefix_values.numpy()))
    keys, values = as_states(header.model.family, *cells)
    before, after, closing = around_question(prompt)
    checked = running or weights
    manifest = Manifest(
        source=header.source.name,
        part=index,
        num_parts=len(header.parts),
        model=header.model.label,
        gguf=None if checked is None else checked.name,
        width=loaded.config.hidden_size,
        stand_ins=stand_ins(tokenizer, keys.shape[1], header.parts[index].checksum),
        before=before,
        after=after,
        closing=closing,
        room=context.room,
    )
    readers = opened._readers_of_copy(path)
    Guard.begin(manifest_path(path)).write(lambda file: file.write(msgspec.json.encode(manifest)), readers)
    Guard.begin(path).write(lambda file: file.writelines(encode(layout, manifest.stand_ins, keys, values)), readers)
    return ExportResult(path, keys.shape[1], tuple(notes))


def _check_pack(path: Path, header: Header, part: int | None) -> None:
    import numpy as np

    require_document(header, path)
    model, count = header.model, len(header.parts)
    require_finished(header, path)
    if model.family not in FAMILIES:
        raise ExportError(
            f"Only {', '.join(FAMILIES)} models can be exported, and this is {model.family}. Use kvpack serve."
        )
    if any(model.windows) or model.adapter or model.attention.get("rope_type", "llama3") != "llama3":
        raise ExportError(
            "A model with sliding layers, an adapter or scaled positions cannot be exported. Use kvpack serve."
        )
    frequencies = np.array([each for table in model.frequencies.values() for each in table], dtype=np.float32)
    if not (frequencies.view(np.uint32) & 0x1FFF).any():  # The bits that float16 and bfloat16 both lack.
        raise ExportError(
            f"{path} comes from a model that was cast after loading, which rounds its rotary frequencies, and "
            f"llama.cpp does not. Rebuild it: kvpack build {shlex.quote(str(path))} --portable"
        )
    if not (header.settings.portable or header.settings.ratio == 1):
        portable = path.with_name(f"{path.name.removesuffix(SUFFIX)}.portable{SUFFIX}")
        ratio = max(header.settings.ratio, 0.5)
        origin = shlex.quote(str(path)) if header.source.has_text else "DOCUMENT"
        raise ExportError(
            f"{path} is not portable: llama.cpp holds no bias, and as many slots in every head. Rebuild it first: "
            f"kvpack build {origin} --portable --ratio {ratio:g} -o {shlex.quote(str(portable))}"
        )
    if (part is None and count > 1) or not 0 <= (part or 0) < count:
        raise OptionError(f"A slot holds one part, and {path} has {count:,}. Choose one of them, with --part.")


def _check_output(path: Path, force: bool) -> None:
    if _UNFIT.search(path.name) or path.suffix != STATE_SUFFIX:
        raise OptionError(
            f"Name the output plainly, and end it in {STATE_SUFFIX}, or name a folder; got {path.name!r}."
        )
    manifest = manifest_path(path)
    for each, opening in ((path, b"qsgg"), (manifest, b'{"kvpack_export"')):
        if check_destination(each, force=True) and not force:
            with each.open("rb") as file:
                if file.read(len(opening)) != opening or not manifest.exists():
                    raise ExportError(
                        f"{each} exists and is no export. Choose another name, or overwrite it with --force."
                    )

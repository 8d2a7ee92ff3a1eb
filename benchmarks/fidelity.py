"""Fidelity and size of packs and their peers, on each document's own questions, through the code of kvpack eval.

The questions never feed a build. A build uses the model's predictor, if kvpack calibrate has stored one. "Fidelity" is
for the bare questions, and "As asked" for them with the instruction and focus, which a pack's own estimate is about.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import peers
import torch
from documents import SAMPLES, Document, make_parser, now, print_conditions, read_documents, spread, stock_seconds
from report import Row, print_details

import kvpack
from kvpack.compact.building import assemble_one
from kvpack.compact.fitting import choose_tokens, kept_slots
from kvpack.compact.native import native_engine
from kvpack.compact.parts import PartTokens
from kvpack.compact.predictors import find_predictor
from kvpack.compact.probing import probe_for_each, probe_part
from kvpack.compact.settings import EFFORTS, make_settings
from kvpack.engines.context import Context
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.prefill import prefill
from kvpack.evaluation.fidelity import Contender, compare, only_part
from kvpack.format.contents import file_size
from kvpack.matching.score import slots_per_head
from kvpack.sync.packing import SHRUNK, with_part_at

PEERS = ("h2o", "paper", "paper-budgets", "kvzip", "expected-attention")
# Where "paper-budgets" learns its fixed budget for each head. No benchmark asks about it.
CALIBRATION = "handbook.txt"

Mix = tuple[float, int | None]  # Ratio and bits.
Entry = tuple[Contender, dict[str, Any]]  # With the fields of its rows that no question changes.


def mix(text: str) -> Mix:
    ratio, _, bits = text.partition(":")
    return float(ratio), int(bits) if bits else None


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=[*EFFORTS, *PEERS], default=["standard"])
    parser.add_argument("--ratios", nargs="+", type=mix, default=[(0.2, None), (0.1, None)], metavar="RATIO[:BITS]")
    parser.add_argument("--questions", type=int, help="At most this many for each document, evenly spread.")
    parser.add_argument("--uncalibrated", action="store_true", help="Also build each pack without the predictor.")
    parser.add_argument("--portable", action="store_true", help="Build portable packs.")
    parser.add_argument("--evict", action="store_true", help="Also keep each pack's tokens as they are, unfitted.")
    parser.add_argument("--shrink", action="store_true", help="Also shrink each pack, as serve --max-disk does.")
    parser.add_argument("--accuracy", action="store_true", help="Also let each method write its own answers.")
    parser.add_argument("--focus", action="store_true", help="Also give each pack's accuracy as ask answers.")
    parser.add_argument("--kvpress", type=Path, metavar="PYTHON", help="The Python of an environment with kvpress.")
    parser.add_argument("--widen", action="store_true", help="Speeds up bfloat16 on a CPU without its instructions.")
    parser.add_argument("--save", type=Path, metavar="FILE", help="Append the results, for report.py.")
    arguments = parser.parse_args()
    if arguments.kvpress is None and set(arguments.methods) & set(peers.PRESS_SETTINGS):
        parser.error("kvpress's methods need --kvpress.")
    return arguments


def widen(model: torch.nn.Module) -> None:
    """Take each linear layer's product in float32 and round the result, as hardware for bfloat16 does."""

    def forward(weight: torch.Tensor, bias: torch.Tensor | None, states: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(states.float(), weight, bias).to(states.dtype)

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(forward, layer.weight.float(), None if layer.bias is None else layer.bias.float())


def layout_of(model: Any, tokenizer: Any, text: str) -> PartTokens:
    return only_part(model.config, tokenizer, kvpack.Document(text), make_settings())


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = now()
    return function(*args), now() - start


def packs(subject: peers.Subject, method: str, arguments: argparse.Namespace) -> Iterator[Entry]:
    """The two steps of kvpack.build. Ratios that take the same effort share the first."""
    model, document, (effort, _, without) = subject.model, subject.document, method.partition(", ")
    tokenizer = document.prompt.tokenizer
    shared = {"effort": effort, "portable": arguments.portable}
    all_settings = [make_settings(ratio=ratio, bits=bits, **shared) for ratio, bits in arguments.ratios]
    predictor = None if without else find_predictor(identify(model, tokenizer))
    studies, study = probe_for_each(model, document, all_settings, predictor), None
    with tempfile.TemporaryDirectory() as folder:
        for _ in all_settings:
            (settings, probed, _), seconds = timed(next, studies)
            if probed is not study:
                study, study_seconds = probed, seconds
            contents, seconds = timed(assemble_one, study, settings)
            ratio, bits = settings.ratio, settings.bits
            forms = {method: contents}
            if arguments.shrink:
                (info,), (read,) = contents.header.parts, contents.parts
                forms[f"{method}, shrunk"] = with_part_at(SHRUNK, contents, 0, info, read())
            for name, own in forms.items():
                kvpack.Pack(own).save(path := Path(folder, "pack.safetensors"))
                pack = kvpack.load(path)
                context = kvpack.Session(pack, model, tokenizer).prepare("?")[CACHE_ARGUMENT].contexts[0]
                fields = {"method": name, "bits": bits, "estimate": pack.fidelity, "pack": pack}
                yield Contender("pack", ratio, context, path.stat().st_size, study_seconds + seconds), fields
            if arguments.evict:
                context = study.context_with(kept_slots(study, choose_tokens(study, contents.header.settings)))
                yield Contender("pack", ratio, context, file_size(contents), study_seconds), {"method": "eviction"}


def head_shares(model: Any, tokenizer: Any, ratios: list[float]) -> dict[float, torch.Tensor]:
    """The authors publish no head budgets for these models, so the paper's method gets kvpack's from another text."""
    study = probe_part(model, layout_of(model, tokenizer, (SAMPLES / CALIBRATION).read_text()), make_settings())
    return {ratio: choose_tokens(study, make_settings(ratio=ratio)).sum(dim=-1).flatten() for ratio in ratios}


def rivals(
    subject: peers.Subject, arguments: argparse.Namespace, ratios: list[float], shares: dict[float, torch.Tensor]
) -> Iterator[tuple[str, float, Context, float]]:
    """Each peer at each ratio, with the seconds that it takes from the text."""
    num_tokens, paper = len(subject.document.token_ids), None
    for method in (method for method in arguments.methods if method in PEERS):
        if method == "h2o":
            shrink, seconds = timed(peers.prepare_h2o, subject)  # Its own pass is a prefill.
        elif method in peers.PRESS_SETTINGS:
            shrink, seconds = peers.prepare_press(subject, method, arguments.kvpress)
        else:
            paper = paper or timed(peers.prepare_paper, subject)
            shrink, seconds = paper[0], subject.prefill_seconds + paper[1]
        for ratio in ratios:
            budget = slots_per_head(ratio, num_tokens)
            if method == "paper":
                budget = [budget] * len(list(subject.heads()))
            elif method == "paper-budgets":
                budget = peers.share_out(shares[ratio], budget, num_tokens)
            context, more = timed(shrink, budget)
            yield method, ratio, context, seconds + more


def measure(
    model: Any, tokenizer: Any, document: Document, arguments: argparse.Namespace, shares: dict[float, torch.Tensor]
) -> Iterator[Row]:
    laid_out, identity = layout_of(model, tokenizer, document.text), identify(model, tokenizer)
    num_prefix, num_tokens = len(laid_out.prefix_ids), len(laid_out.token_ids)
    subject = peers.Subject(model, laid_out, *timed(prefill, model, laid_out.prefix_ids + laid_out.token_ids))

    def size(ratio: float) -> int:
        return identity.cache_bytes(num_prefix, identity.full_slots(slots_per_head(ratio, num_tokens)))

    stock = stock_seconds(model, laid_out.prefix_ids + laid_out.token_ids)
    entries = [(Contender("full", 1, subject.full.context(), size(1), subject.prefill_seconds), {"method": "full"})]
    for effort in (method for method in arguments.methods if method in EFFORTS):
        for method in [effort, f"{effort}, uncalibrated"][: 1 + arguments.uncalibrated]:
            entries += packs(subject, method, arguments)
    for method, ratio, context, seconds in rivals(subject, arguments, [ratio for ratio, _ in arguments.ratios], shares):
        entries.append((Contender("pack", ratio, context, size(ratio), seconds), {"method": method}))
    entries.append(
        (Contender("none", 0, prefill(model, laid_out.prefix_ids).context(), size(0), 0), {"method": "none"})
    )
    for task in dict.fromkeys(question.task for question in document.questions):
        questions = spread([question for question in document.questions if question.task == task], arguments.questions)
        has_gold = any(question.answers for question in questions)
        contenders = [
            replace(contender, writes_answers=contender.kind == "full" or (arguments.accuracy and has_gold))
            for contender, _ in entries
        ]
        scores = compare(model, tokenizer, [(laid_out, contenders, questions)], focus=False)
        silent = [replace(contender, writes_answers=contender.kind == "full") for contender in contenders]
        asked = compare(model, tokenizer, [(laid_out, silent, questions)], focus=True)
        for score, own, (_, fields) in zip(scores, asked, entries, strict=True):
            pack, fields = fields.get("pack"), {name: value for name, value in fields.items() if name != "pack"}
            if arguments.focus and has_gold and pack is not None:
                answers = kvpack.Session(pack, model, tokenizer).ask_many(
                    [each.question for each in questions], max_new_tokens=32
                )
                marks = [bool(gold.is_answered_by(each.text)) for gold, each in zip(questions, answers, strict=True)]
                fields["focused_accuracy"] = sum(marks) / len(marks)
            yield Row(
                task=task or (arguments.data.stem if arguments.data else "samples"),
                document=document.id,
                questions=len(questions),
                ratio=score.ratio,
                kl=score.kl,
                kl_without_document=scores[-1].kl,
                fidelity_as_asked=own.fidelity,
                accuracy=score.accuracy,
                times_smaller=size(1) / score.bytes,
                prefills=score.build_seconds / stock,
                **fields,
            )


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    if arguments.widen:
        widen(model)
    native_engine(model, identify(model, tokenizer), tokenizer)  # No build is charged for loading it.
    ratios = [ratio for ratio, _ in arguments.ratios]
    shares = head_shares(model, tokenizer, ratios) if "paper-budgets" in arguments.methods else {}
    rows = []
    for document in read_documents(arguments):
        new = list(measure(model, tokenizer, document, arguments, shares))
        print(f"{document.id}: KL", ", ".join(f"{row.kl:.4f}" for row in new if row.method != "full"), flush=True)
        if arguments.save:
            with arguments.save.open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(new))
        rows += new
    print_details(rows)


if __name__ == "__main__":
    main()

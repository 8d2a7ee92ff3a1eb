"""kvpack models"""

import dataclasses
from typing import Annotated

from typer import Argument, Exit

import kvpack
from kvpack.cli import options, summary
from kvpack.cli.terminal import complain, print_json, printable

_VERDICTS = {
    "run": "has been run",
    "tested": "its family is tested",
    "untested": "untested; checked on loading",
}


def models(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Hub names or folders. No weights are downloaded.")
    ] = None,
    revision: options.Revision = None,
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """List the tried models, or tell whether others will work.

    \b
    kvpack models
    kvpack models Qwen/Qwen3-8B --quantize 4
    """
    if names or quantize:
        names = names or [each.name for each in kvpack.tried_models()]
        reports = [kvpack.check_model(name, revision=revision, quantize=quantize) for name in names]
    else:
        reports = list(kvpack.tried_models())
    usable = [each for each in reports if each.status != "refused"]
    if as_json:
        print_json([dataclasses.asdict(each) for each in reports])
    elif usable:
        width = max(len(each.name) for each in usable)
        print(f"{'Model':{width}}  {'Weights':>9}  {'Pack':>9}")
        for each in usable:
            weights, pack = summary.size_of(each.weight_bytes), summary.size_of(each.pack_bytes)
            print(printable(f"{each.name:{width}}  {weights:>9}  {pack:>9}  {_VERDICTS[each.status]}"))
        print("Weights are at 16 bits unless quantised. A pack is of 1,000 tokens, and keeps 20%.")
    for each in reports:
        if each.reason is not None:
            complain(each.reason)
    raise Exit(len(usable) < len(reports))

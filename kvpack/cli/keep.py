"""kvpack keep"""

from typing import Annotated

from typer import Argument

import kvpack
from kvpack.cli.terminal import printable


def keep(
    packs: Annotated[list[str], Argument(metavar="PACK...", help="Packs whose source is gone or left out.")],
) -> None:
    """Keep packs in their library, whatever becomes of their sources.

    \b
    kvpack keep packs/old-contract.pdf.safetensors
    """
    for pack in packs:
        kvpack.keep(pack)
        print(printable(f"Kept {pack}. It no longer follows a source."))

"""Options that mean the same in every verb."""

from typing import Annotated

from typer import Option

Model = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        metavar="NAME",
        help="A hub name or a folder. For a document the default is $KVPACK_MODEL, else "
        "HuggingFaceTB/SmolLM2-360M-Instruct; for a pack, its own model.",
    ),
]
Revision = Annotated[str | None, Option(metavar="REF", help="The model's branch, tag or commit on the hub.")]
Adapter = Annotated[str | None, Option(metavar="NAME", help="A LoRA adapter: a hub name or a folder. Needs peft.")]
Device = Annotated[
    str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N, mps, or spread to share the layers over all devices.")
]
Dtype = Annotated[str, Option(metavar="NAME", help="auto, float32, bfloat16 or float16.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]

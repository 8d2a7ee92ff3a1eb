"""kvpack serve"""

from contextlib import ExitStack
from typing import Annotated

from typer import Argument, Option

import kvpack
from kvpack.cli import options
from kvpack.cli.terminal import progress_bars, tell, warn
from kvpack.serving.limits import DEFAULT_HOST, DEFAULT_PORT, Limits


def serve(
    packs: Annotated[str, Argument(metavar="DIR | PACK", help="Packs that come or change later are picked up.")],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs --api-key or --no-auth.")
    ] = DEFAULT_HOST,
    port: Annotated[int, Option(metavar="N", help="0 takes any free one.")] = DEFAULT_PORT,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="KVPACK_API_KEY", help="Clients must send this.")
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Let anyone in, on any address.")] = False,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="For loaded packs, such as 4GB. Default: half of what is free.")
    ] = None,
    max_batch: Annotated[int, Option(metavar="N", help="Requests that decode together.")] = Limits.max_batch,
    max_queue: Annotated[int, Option(metavar="N", help="Requests that may wait for a place.")] = Limits.max_queue,
    max_prompt_tokens: Annotated[
        int, Option(metavar="N", help="The most in a request's messages.")
    ] = Limits.max_prompt_tokens,
    max_new_tokens: Annotated[
        int, Option(metavar="N", help="The most that a request may ask for.")
    ] = Limits.max_new_tokens,
    retriever: options.Retriever = None,
    model: options.Model = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
) -> None:
    """Serve packs over OpenAI's chat completions protocol.

    \b
    kvpack serve packs/
    curl http://127.0.0.1:8000/v1/models
    """
    with ExitStack() as starting:

        def announce(url: str) -> None:
            starting.close()
            tell(f"Serving {packs} at {url}", "bold")
            tell(f'Ask the model "library", or a pack from {url}/models\nCtrl-C stops it once its requests are done.')

        kvpack.serve(
            packs,
            host=host,
            port=port,
            api_key=api_key,
            no_auth=no_auth,
            max_memory=None if max_memory is None else options.parse_size(max_memory),
            max_batch=max_batch,
            max_queue=max_queue,
            max_prompt_tokens=max_prompt_tokens,
            max_new_tokens=max_new_tokens,
            retriever=retriever,
            model=model,
            revision=revision,
            adapter=adapter,
            device=device,
            dtype=dtype,
            quantize=quantize,
            on_ready=announce,
            on_warning=lambda message: warn([message]),
            progress=starting.enter_context(progress_bars()),
        )

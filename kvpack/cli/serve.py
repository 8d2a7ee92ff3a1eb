"""kvpack serve"""

from contextlib import ExitStack, closing
from typing import Annotated

from typer import Argument, Option

import kvpack
from kvpack.cli import options
from kvpack.cli.request_log import RequestLog
from kvpack.cli.terminal import progress_bars, tell, warn
from kvpack.serving.limits import DEFAULT_HOST, DEFAULT_PORT, Limits


def serve(
    packs: Annotated[str, Argument(metavar="DIR | PACK", help="Packs that come or change later are picked up.")],
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs a key or --no-auth.")] = DEFAULT_HOST,
    port: Annotated[int, Option(metavar="N", help="0 takes any free one.")] = DEFAULT_PORT,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="KVPACK_API_KEY", help="Clients must send this.")
    ] = None,
    keys: Annotated[str | None, Option(metavar="FILE", help="Several keys, each with its folders, in TOML.")] = None,
    cors: Annotated[list[str] | None, Option(metavar="ORIGIN", help="Let this site's pages call. Repeatable.")] = None,
    log: Annotated[str | None, Option(metavar="FILE", help="Append the requests' log here, not to stderr.")] = None,
    log_questions: Annotated[bool, Option("--log-questions", help="Put each question in the log.")] = False,
    no_auth: Annotated[bool, Option("--no-auth", help="Let anyone in, on any address.")] = False,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="For loaded packs, such as 4GB. Default: half of what is free.")
    ] = None,
    conversation_memory: Annotated[
        str | None, Option(metavar="SIZE", help="For the cache of earlier turns. Default: an eighth of what is free.")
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
    engine: options.Engine = "auto",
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
    with closing(RequestLog(log)) as requests, ExitStack() as starting:

        def announce(url: str) -> None:
            starting.close()
            tell(f"Serving {packs} at {url}", "bold")
            tell(f'Ask the model "library", or a pack from {url}/models\nCtrl-C stops it once its requests are done.')

        kvpack.serve(
            packs,
            host=host,
            port=port,
            api_key=api_key,
            keys=keys,
            no_auth=no_auth,
            cors=cors or (),
            conversation_memory=None if conversation_memory is None else options.parse_size(conversation_memory),
            on_request=requests.add,
            log_questions=log_questions,
            max_memory=None if max_memory is None else options.parse_size(max_memory),
            max_batch=max_batch,
            max_queue=max_queue,
            max_prompt_tokens=max_prompt_tokens,
            max_new_tokens=max_new_tokens,
            retriever=retriever,
            model=model,
            engine=engine,
            revision=revision,
            adapter=adapter,
            device=device,
            dtype=dtype,
            quantize=quantize,
            on_ready=announce,
            on_warning=lambda message: warn([message]),
            progress=starting.enter_context(progress_bars()),
        )

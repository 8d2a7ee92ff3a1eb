"""kvpack inside a vLLM server: the packs that it offers, their requests in its scheduler, and attention over them."""


def register() -> None:
    """vLLM calls this in each of its processes, perhaps more than once. The connector is imported when it is chosen."""
    from contextlib import suppress

    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with suppress(ValueError):
        KVConnectorFactory.register_connector("KvpackConnector", f"{__name__}.connector", "KvpackConnector")

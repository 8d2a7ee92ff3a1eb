"""A KV connector for vLLM, which loads this package as a plugin."""


def register() -> None:
    """vLLM calls this in each of its processes, perhaps more than once. The connector is imported when it is chosen."""
    from contextlib import suppress

    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with suppress(ValueError):
        KVConnectorFactory.register_connector("KvpackConnector", "kvpack.engines.vllm.connector", "KvpackConnector")

"""The connector under vLLM's real scheduler. `make test-vllm` installs vLLM without its kernels, and runs these.

The workers' layers are stand-ins with a plain cache. The test then attends over that cache with a stock model.
"""

from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache

import kvpack
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from tests.tiny import TEXT, next_logits, tiny_model

pytest.importorskip("vllm")

from vllm import SamplingParams, config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.plugins import load_general_plugins
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvpack.engines.vllm import connector

BLOCK, QUESTION = 16, "Who is the captain?"


class Layer:
    num_kv_heads = 2

    def __init__(self, num_blocks):
        self.kv_cache, self.impl = torch.zeros(2, num_blocks * BLOCK, 2, 8), self

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        kv_cache[:, slot_mapping] = torch.stack([key, value])


class Server:
    def __init__(self, folder, tokenizer, num_blocks=100):
        load_general_plugins()
        init_none_hash(sha256)
        self.tokenizer, self.requests = tokenizer, []
        own = config.VllmConfig(
            model_config=config.ModelConfig(str(folder / "model"), dtype="float32", max_model_len=512),
            scheduler_config=config.SchedulerConfig(
                max_model_len=512, max_num_batched_tokens=512, is_encoder_decoder=False, async_scheduling=False
            ),
            cache_config=config.CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
            device_config=config.DeviceConfig("cpu"),
            kv_transfer_config=config.KVTransferConfig(
                kv_connector="KvpackConnector",
                kv_role="kv_consumer",
                kv_connector_extra_config={"packs": str(folder / "packs")},
            ),
        )
        own.cache_config.num_gpu_blocks = num_blocks
        spec = caches.FullAttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=8, dtype=torch.float32)
        cache = caches.KVCacheConfig(num_blocks, [], [caches.KVCacheGroupSpec(["layer"], spec)])
        self.scheduler = Scheduler(own, cache, StructuredOutputManager(own), block_size=BLOCK)
        self.worker = KVConnectorFactory.create_connector(own, KVConnectorRole.WORKER, cache)
        self.layers = {f"model.layers.{number}.self_attn.attn": Layer(num_blocks) for number in range(2)}

    def add(self, params, messages=None, max_tokens=200):
        messages = messages or [{"role": "user", "content": QUESTION}]
        token_ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params})
        hasher = get_request_block_hasher(BLOCK, sha256)
        self.requests.append(Request(str(len(self.requests)), token_ids, sampling, None, block_hasher=hasher))
        self.scheduler.add_request(self.requests[-1])
        return self.requests[-1]

    def step(self):
        """Returns how many tokens the model had to read for each request, and the loads."""
        output = self.scheduler.schedule()
        self.worker.bind_connector_metadata(output.kv_connector_metadata)
        self.worker.start_load_kv(SimpleNamespace(no_compile_layers=self.layers))
        ids = list(output.num_scheduled_tokens)
        result = ModelRunnerOutput(ids, {each: at for at, each in enumerate(ids)}, [[70] for _ in ids])
        result.kv_connector_output = KVConnectorOutput(invalid_block_ids=self.worker.get_block_ids_with_load_errors())
        self.scheduler.update_from_output(output, result)
        return output.num_scheduled_tokens, output.kv_connector_metadata.loads

    @torch.no_grad()
    def logits(self, request, pack):
        """What a stock model makes of the request's prompt, given the cells in its blocks."""
        count = len(pack.prefix_ids) + pack.header.num_slots // 4
        (blocks,) = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        places = (BLOCK * torch.tensor(blocks)[:, None] + torch.arange(BLOCK)).flatten()[:count]
        cache = DynamicCache()
        for number, layer in enumerate(self.layers.values()):
            cache.update(*layer.kv_cache[:, places].transpose(1, 2)[:, None], number)
        return tiny_model()(torch.tensor([request.prompt_token_ids[count:]]), **{CACHE_ARGUMENT: cache}).logits[0, -1]


@pytest.fixture
def build(tmp_path, model, tokenizer, monkeypatch):
    monkeypatch.setattr(connector, "get_tensor_model_parallel_rank", lambda: 0)
    monkeypatch.setattr(connector, "get_tensor_model_parallel_world_size", lambda: 1)
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "packs").mkdir()

    def build(name, text=TEXT, own=model, **settings):
        pack = kvpack.build(
            own, tokenizer, text, **{"portable": True, "bits": 32, "ratio": 0.4, "effort": "fast"} | settings
        )
        pack.save(tmp_path / f"packs/{name}.safetensors")
        return pack

    return build


@pytest.mark.parametrize("ratio", [1, 0.4])
def test_only_the_question_is_read_and_the_logits_are_those_of_transformers(build, tmp_path, model, tokenizer, ratio):
    pack, server = build("ferry", ratio=ratio), Server(tmp_path, tokenizer)
    request, plain = server.add({"kvpack": "ferry"}), server.add(None)
    read, _ = server.step()
    assert read == {
        "0": kvpack.Session(pack, model, tokenizer).prepare(QUESTION)["input_ids"].shape[1],
        "1": plain.num_prompt_tokens,
    }
    torch.testing.assert_close(server.logits(request, pack), next_logits(pack, model, tokenizer), atol=1e-3, rtol=0)


def test_the_prefix_cache_serves_the_same_pack_and_no_other(build, tmp_path, model, tokenizer):
    packs, server = {"a": build("a"), "b": build("b", TEXT.replace("Vell", "Moss"))}, Server(tmp_path, tokenizer)
    starts = []
    for name in "aba":
        question = "Who" + "?" * len(starts)
        request = server.add({"kvpack": name}, [{"role": "user", "content": question}])
        starts.append([load.start for load in server.step()[1]])
        expected = next_logits(packs[name], model, tokenizer, question)
        torch.testing.assert_close(server.logits(request, packs[name]), expected, atol=1e-3, rtol=0)
    assert starts[:2] == [[0], [0]] and starts[2] != [0]


def test_a_request_that_was_preempted_gets_its_cells_again(build, tmp_path, model, tokenizer):
    build("a")
    pack, server = build("b", TEXT.replace("Vell", "Moss")), Server(tmp_path, tokenizer, num_blocks=17)
    server.add({"kvpack": "a"}, max_tokens=120)
    second = server.add({"kvpack": "b"})
    while not (server.step()[1] and second.num_preemptions):
        assert not second.is_finished()
    torch.testing.assert_close(server.logits(second, pack), next_logits(pack, model, tokenizer), atol=1e-3, rtol=0)


def test_what_cannot_be_answered_from_its_pack_fails_and_the_others_go_on(build, tmp_path, tokenizer):
    for name, settings in {
        "good": {},
        "biased": {"portable": False},
        "parts": {"part_tokens": 128},
        "moved": {},
    }.items():
        build(name, **settings)
    build("foreign", own=tiny_model(seed=1))
    build("../outside")
    server = Server(tmp_path, tokenizer)
    bad = [
        server.add({"kvpack": name}) for name in ("none", "../outside", "biased", "parts", "foreign", "moved", 7, "\0")
    ]
    bad.append(
        server.add({"kvpack": "good"}, [{"role": "system", "content": "Rhyme."}, {"role": "user", "content": "?"}])
    )
    bad.append(server.add({"kvpack": "good"}, [{"role": "user", "content": "?" * 450}]))
    good = [server.add({"kvpack": "good"}), server.add({"kvpack": "parts", "part": 2})]
    build("moved", "Another text.")
    server.step()
    assert [(each.status, each.num_output_tokens) for each in bad] == [(RequestStatus.FINISHED_ERROR, 0)] * len(bad)
    assert [(each.status, each.num_output_tokens) for each in good] == [(RequestStatus.RUNNING, 1)] * 2

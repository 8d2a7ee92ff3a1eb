"""At ratio 1 and 32 bits, every way of generating equals the stock model on the whole prompt."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import TextIteratorStreamer

import kvpack
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from tests.tiny import QUESTIONS, TEXT, cache_of, next_logits, tiny_model, whole_prompt

LENGTH = {"max_new_tokens": 10, "min_new_tokens": 10}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 0.8, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
    ],
    ids=["greedy", "sampling", "num_return_sequences", "beams"],
)
def test_generate(exact, model, stock, tokenizer, options, kernels):
    inputs = kvpack.Session(exact, model, tokenizer).prepare(QUESTIONS[0])
    torch.manual_seed(1)
    expected = stock.generate(whole_prompt(exact, inputs), **LENGTH, **options)
    torch.manual_seed(1)
    assert torch.equal(model.generate(**inputs, **LENGTH, **options)[:, -10:], expected[:, -10:])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_batch_of_unequal_questions(exact, model, stock, tokenizer, options):
    inputs = kvpack.Session(exact, model, tokenizer).prepare(QUESTIONS)
    for row, tokens in enumerate(model.generate(**inputs, **LENGTH, **options)):
        assert torch.equal(tokens[-10:], stock.generate(whole_prompt(exact, inputs, row), **LENGTH, **options)[0, -10:])


def test_prompt_lookup_crops_the_cache(exact, model, stock, tokenizer):
    inputs = kvpack.Session(exact, model, tokenizer).prepare("".join(map(chr, range(33, 127))))
    expected = stock.generate(whole_prompt(exact, inputs), **LENGTH)
    assert torch.equal(model.generate(**inputs, **LENGTH, prompt_lookup_num_tokens=3)[:, -10:], expected[:, -10:])


def test_a_plain_forward_pass_on_a_padded_batch_with_gradients(exact, model, stock, tokenizer, kernels):
    with torch.inference_mode():
        inputs = kvpack.Session(kvpack.Pack(exact._contents), model, tokenizer).prepare(QUESTIONS)
    inputs |= {name: inputs[name].clone() for name in ("input_ids", "attention_mask")}
    logits = model(**inputs).logits
    for row in range(len(QUESTIONS)):
        torch.testing.assert_close(
            logits[row, -1], stock(whole_prompt(exact, inputs, row)).logits[0, -1], atol=1e-4, rtol=0
        )
    logits[:, -1].sum().backward()
    assert model.model.layers[0].self_attn.q_proj.weight.grad.isfinite().all()


def test_a_streamer(exact, model, stock, tokenizer):
    inputs = kvpack.Session(exact, model, tokenizer).prepare(QUESTIONS[0])
    ours, theirs = (TextIteratorStreamer(tokenizer, skip_prompt=True) for _ in range(2))
    stock.generate(whole_prompt(exact, inputs), streamer=theirs, **LENGTH)
    model.generate(**inputs, streamer=ours, **LENGTH)
    assert "".join(ours) == "".join(theirs) != ""


def test_several_turns_as_messages(exact, model, stock, tokenizer):
    history = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Idra."}]
    inputs = kvpack.Session(exact, model, tokenizer).prepare("Since when?", messages=history)
    chat = [{"role": "user", "content": f"{TEXT}\n\nWho?"}, history[1], {"role": "user", "content": "Since when?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert torch.equal(whole_prompt(exact, inputs), prompt)
    assert torch.equal(model.generate(**inputs, **LENGTH)[:, -10:], stock.generate(prompt, **LENGTH)[:, -10:])


@pytest.mark.parametrize("branch", [lambda cache: cache, copy.deepcopy])
def test_several_turns_on_one_cache(exact, model, stock, tokenizer, branch):
    inputs = kvpack.Session(exact, model, tokenizer).prepare(QUESTIONS[0])
    ids = torch.cat([model.generate(**inputs, **LENGTH), torch.tensor([[3, 50, 60, 70]])], dim=1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), CACHE_ARGUMENT: branch(cache_of(inputs))}
    prompt = whole_prompt(exact, inputs)
    expected = stock.generate(prompt, attention_mask=torch.ones_like(prompt), **LENGTH)
    assert torch.equal(model.generate(**inputs, **LENGTH)[:, -10:], expected[:, -10:])


def test_a_cache_that_was_reset_starts_over(exact, model, tokenizer):
    inputs = kvpack.Session(exact, model, tokenizer).prepare(QUESTIONS[0])
    first = model.generate(**inputs, **LENGTH)
    cache_of(inputs).reset()
    assert torch.equal(model.generate(**inputs, **LENGTH), first)


def test_one_pack_serves_several_threads_beside_calls_without_it(pack_path, model, stock, tokenizer):
    pack, plain = kvpack.load(pack_path), torch.arange(10, 40)[None]

    def work(question):
        if question is None:
            return model.generate(plain, **LENGTH).tolist()
        return model.generate(**kvpack.Session(pack, model, tokenizer).prepare(question), **LENGTH).tolist()

    jobs = [*QUESTIONS, None] * 4
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, jobs))
    assert together == [work(job) for job in jobs]
    assert together[3] == stock.generate(plain, **LENGTH).tolist()


def test_questions_neither_change_nor_copy_the_pack(pack_path, model, tokenizer):
    pack = kvpack.load(pack_path)
    before = next_logits(pack, model, tokenizer)
    one, many = (kvpack.Session(pack, model, tokenizer).prepare(each) for each in ("Why?", QUESTIONS * 4))
    model.generate(**many, **LENGTH, num_beams=2)
    (context,) = {*cache_of(one).contexts, *cache_of(many).contexts}
    assert cache_of(many).get_seq_length() == many["input_ids"].shape[1] + 9
    held = sum(int((pages.bias > -1e9).sum()) for pages in context.runs[0].layers)
    assert held == pack.header.num_slots + 4 * len(pack.prefix_ids)
    assert torch.equal(next_logits(pack, model, tokenizer), before)
    pack.save(pack_path.with_name("again"))
    assert pack_path.with_name("again").read_bytes() == pack_path.read_bytes()


@pytest.mark.parametrize("built", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("run", [torch.float32, torch.bfloat16, torch.float16])
def test_a_pack_runs_in_another_dtype(tokenizer, built, run):
    pack = kvpack.build(tiny_model().to(built), tokenizer, TEXT, ratio=1)
    expected = next_logits(pack, tiny_model().to(built), tokenizer)
    assert (next_logits(pack, tiny_model().to(run), tokenizer) - expected).norm() < 0.08 * expected.norm()


def test_rounded_rotary_frequencies_do_not_turn_queries_away_from_the_keys(model, tokenizer):
    pack = kvpack.build(model, tokenizer, TEXT * 3, ratio=1, bits=32)
    rounded = tiny_model()
    rounded.model.rotary_emb.bfloat16()  # What model.to(torch.bfloat16) does to them.
    buffer = rounded.model.rotary_emb.inv_freq.clone()
    torch.testing.assert_close(next_logits(pack, rounded, tokenizer), next_logits(pack, model, tokenizer))
    assert torch.equal(rounded.model.rotary_emb.inv_freq, buffer)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_the_model_is_its_old_self_without_a_pack_and_after_detach(pack, tokenizer, implementation):
    model = tiny_model(attn_implementation=implementation)
    ids = torch.arange(10, 50).view(2, 20)
    plain = {"input_ids": ids, "attention_mask": (ids > 14).long()}
    before, attributes = model(**plain).logits, set(vars(model))
    next_logits(pack, model, tokenizer)
    assert torch.equal(model(**plain).logits, before)
    kvpack.detach(model)
    assert torch.equal(model(**plain).logits, before)
    assert model.config._attn_implementation == implementation
    assert set(vars(model)) == attributes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_copy_of_an_attached_model_stands_alone(pack, model, tokenizer):
    expected = model.generate(**kvpack.Session(pack, model, tokenizer).prepare("Why?"), **LENGTH)
    twin = copy.deepcopy(model)
    kvpack.detach(model)
    assert torch.equal(twin.generate(**kvpack.Session(pack, twin, tokenizer).prepare("Why?"), **LENGTH), expected)
    kvpack.detach(twin)
    assert not twin.model._forward_pre_hooks


def test_a_model_with_layers_offloaded_to_disk(model_folder, pack, model, tokenizer, tmp_path):
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "model.embed_tokens": "cpu", "model.norm": "cpu"}
    places |= {"model.rotary_emb": "cpu", "lm_head": "disk"}
    spread = type(model).from_pretrained(model_folder, device_map=places, offload_folder=tmp_path)
    assert spread.lm_head.weight.is_meta
    expected = next_logits(pack, model, tokenizer)
    torch.testing.assert_close(next_logits(pack, spread, tokenizer), expected)
    rebuilt = kvpack.build(spread, tokenizer, TEXT)
    torch.testing.assert_close(next_logits(rebuilt, model, tokenizer), expected, atol=0.02, rtol=0)

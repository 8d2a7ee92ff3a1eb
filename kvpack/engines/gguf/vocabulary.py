"""The tokenizer, chat template and stop tokens that a GGUF describes, as in llama.cpp's src/llama-vocab.cpp."""

from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from kvpack.engines.gguf.design import unusable
from kvpack.engines.gguf.files import Table
from kvpack.engines.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = range(1, 5)  # The kinds of token.
_ADDED = {_UNKNOWN, _CONTROL, _USER_DEFINED}
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one or two stop tokens, where generation_config.json had more. llama.cpp too knows them by their text.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"}
_ENDS |= {"<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"}

# A file only names the pattern that cuts a text into words, before their bytes are merged.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED, _SIGNS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"), r" ?[^\s\p{L}\p{N}]+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_WORDS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_LLAMA3.replace("{1,3}", ""),)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    "gpt-2": (_GPT2,),
    "tekken": (rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",),
    "gpt-4o": (rf"{_CASED[0]}{_SUFFIX}?|{_CASED[1]}{_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",),
}
# These take a word that is in the vocabulary as it is, and start a text with BOS unless the file says otherwise.
_LIKE_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "tekken")

# Ollama's own Gemma files have no template. These write what Ollama writes, for text without tools.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% endif %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_GEMMA4_TEMPLATE = (
    "{{ bos_token }}{% if enable_thinking and messages[0].role != 'system' %}<|turn>system\n<|think|>\n<turn|>\n"
    "{% endif %}{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if enable_thinking and loop.first and m.role == 'system' %}<|think|>\n{% endif %}"
    "{{ m.content | trim }}<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
_GEMMA4_NO_THOUGHT = "{% if add_generation_prompt and not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"


def stop_ids_of(table: Table) -> set[int]:
    tokens, kinds = _field(table, "tokens", ()), _field(table, "token_type", ())
    named = [_field(table, f"{name}_token_id") for name in ("eos", "eot", "eom")]
    added = (at for at, kind in enumerate(kinds[: len(tokens)]) if kind in _ADDED)
    ids = {*named, *_field(table, "eos_token_ids", ()), *(at for at in added if tokens[at] in _ENDS)}
    return {each for each in ids if isinstance(each, int) and 0 <= each < len(tokens)}


def tokenizer_of(table: Table) -> Tokenizer:
    if (model := _field(table, "model")) not in ("gpt2", "llama", "gemma4"):
        raise unusable(table, f"its tokenizer is of the kind {model}, which is not known")
    template = _template(table)
    try:
        tokens, kinds = _tokens(table)
        backend, adds_bos = (_byte_level if model == "gpt2" else _sentencepiece)(table, tokens, kinds)
    except Exception as error:  # tokenizers raises nothing more specific.
        raise unusable(table, f"its vocabulary cannot be used ({error})") from error

    ids = {name: _field(table, f"{own}_token_id") for name, own in _SPECIAL.items()}
    named = {name: tokens[at] for name, at in ids.items() if at in range(len(tokens))}
    # Phi-3's special tokens swallow the white space behind them, which no field says.
    strips = model == "llama" and table.fields["general.architecture"] == "phi3"
    backend.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=kind != _USER_DEFINED or token in _ENDS or token in named.values(),
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in _ADDED or token in named.values()
        ]
    )
    if _field(table, "add_bos_token", adds_bos) and "bos_token" in named:
        bos = {"id": "bos", "ids": [ids["bos_token"]], "tokens": [named["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos $B:1", [bos])
    return Tokenizer(backend, template, named)


def _field(table: Table, name: str, default: Any = None) -> Any:
    return table.fields.get(f"tokenizer.ggml.{name}", default)


def _template(table: Table) -> str | None:
    architecture = table.fields.get("general.architecture")
    if template := table.fields.get("tokenizer.chat_template"):
        return template
    if architecture == "gemma3":
        return _GEMMA3_TEMPLATE
    if architecture == "gemma4":  # Only the small models have embeddings for each layer.
        return _GEMMA4_TEMPLATE + ("" if "per_layer_token_embd.weight" in table.tensors else _GEMMA4_NO_THOUGHT)
    if table.located.has_ollama_template:
        raise unusable(table, "its chat template is only in Ollama's own language, and not in the GGUF")
    return None


def _tokens(table: Table) -> tuple[list[str], list[int]]:
    """Converters pad the vocabulary to the size of the embeddings, and Ollama's can also exceed that."""
    tokens = list(table.fields["tokenizer.ggml.tokens"])
    if (embeddings := table.tensors.get("token_embd.weight")) is not None:
        del tokens[embeddings.shape[0] :]
    while tokens[-1] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    if _field(table, "model") != "gpt2":  # llama.cpp's converter respells Gemma's runs of spaces.
        tokens = [token if token.strip(" ") else "▁" * len(token) for token in tokens]
    first = {token: at for at, token in reversed(list(enumerate(tokens)))}
    tokens = [token if token and first[token] == at else f"[PAD{at}]" for at, token in enumerate(tokens)]
    return tokens, list(_field(table, "token_type", [_NORMAL] * len(tokens))[: len(tokens)])


def _stored_merges(table: Table) -> list[tuple[str, str]]:
    return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in _field(table, "merges", ())]


def _byte_level(table: Table, tokens: list[str], kinds: list[int]) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer without its added tokens, and whether such a one usually adds BOS."""
    words = _field(table, "pre", "default")
    if words in ("", "default") and tokens[128_009:128_010] == ["<|eot_id|>"]:  # Ollama's first files of Llama 3.
        words = "llama-bpe"
    if words not in _WORDS:
        raise ValueError(f"it cuts words by the rule {words!r}, which is not known")
    vocabulary = {token: at for at, token in enumerate(tokens)}
    merges = [pair for pair in _stored_merges(table) if "".join(pair) in vocabulary]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=words in _LIKE_LLAMA3))
    if "qwen" in words:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _WORDS[words]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*cuts, as_bytes]), decoders.ByteLevel()
    return backend, words in _LIKE_LLAMA3


def _sentencepiece(table: Table, tokens: list[str], kinds: list[int]) -> tuple[tokenizers.Tokenizer, bool]:
    architecture, vocabulary = table.fields["general.architecture"], {token: at for at, token in enumerate(tokens)}
    is_gemma = architecture.startswith("gemma")
    if not (merges := _stored_merges(table)):
        # Any two pieces merge, the best first. Gemma's scores do not follow the order of its merges, and its ids do.
        scores = [0] * len(tokens) if is_gemma else _field(table, "scores")
        made = [at for at, kind in enumerate(kinds) if kind in (_NORMAL, _USER_DEFINED)]
        for token in (tokens[at] for at in sorted(made, key=lambda at: -scores[at])):
            cuts = (cut for cut in range(1, len(token)) if token[:cut] in vocabulary and token[cut:] in vocabulary)
            merges += [(token[:cut], token[cut:]) for cut in cuts]
    unknown = "<unk>" if "<unk>" in vocabulary else None
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaces = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if is_gemma or not _field(table, "add_space_prefix", True):
        backend.normalizer = spaces
    else:
        steps.append(decoders.Strip(" ", left=1))
        if architecture == "phi3":  # It has a space behind each special token too.
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(steps)
    return backend, True

"""Ways to damage a pack. All but flips and cuts make the checksums right again, as an attacker would."""

import hashlib
import json
import struct

import safetensors.torch
import torch
from ml_dtypes import bfloat16

from kvpack.format.tensors import checksum

NUMBERS = [0, 1, -1, 2, 3, 4, 7, 64, 255, 10**6, 2**31 - 1, 2**31, 2**40, 2**63, 10**30, 0.5, 1e308, -1e308]
TEXTS = ["", "a", "\x1b]0;title\x07", "../../x", "\0", "a" * 5000, "conversation", "{{ 1 }}", "[/b]", "\ud800"]
OTHERS = [None, True, False, [], {}, [0, 0], [5, 2], [[0, 10**18, "a"]], {"chat_template": "a"}, {"tools": 3}]
TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.uint16, torch.int64]


def flip(data, rng):
    # Half of them in the table, which is a small part of a real pack.
    place = rng.randrange(rng.choice([len(data), 8 + struct.unpack("<Q", data[:8])[0]]))
    return data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]


def cut(data, rng):
    start = rng.randrange(len(data))
    return data[:start] + rng.choice([b"", data[start + rng.randint(1, 64) :], b"\0" + data[start:]])


def edit_table(data, rng):
    table, payload = _split(data)
    _mutate(table[rng.choice(sorted(table.keys() - {"__metadata__"}))], rng)
    encoded = json.dumps(table, separators=(",", ":")).encode()
    return struct.pack("<Q", len(encoded)) + encoded + payload


def edit_header(data, rng):
    return resealed(data, lambda header, tensors: [_mutate(header, rng) for _ in range(rng.choice([1, 1, 1, 3]))])


def edit_tensor(data, rng):
    def change(header, tensors):
        name = rng.choice(sorted(tensors))
        old, way = tensors[name], rng.randrange(8)
        numbers = old.double().flatten()
        if way < 5 and len(numbers):
            extremes = (
                [float("nan"), float("inf"), -3e38, 3e38, 6e4] if old.is_floating_point() else [0, 1, 200, 255, 65_000]
            )
            numbers[rng.randrange(len(numbers))] = rng.choice(extremes)
            tensors[name] = (numbers if old.is_floating_point() else numbers.long()).view(old.shape).to(old.dtype)
        else:
            tensors[name] = rng.choice([old.to(rng.choice(TYPES)), old[1:].clone(), old[None], old[:0].clone()])
        group = name.rpartition(".")[0]
        entry = header
        for key in group.replace("documents", "conversation.documents").split("."):
            entry = entry[int(key) if key.isdigit() else key]
        own = {each.rpartition(".")[2]: tensor for each, tensor in tensors.items() if each.rpartition(".")[0] == group}
        entry["checksum"] = checksum({each: _as_array(tensor) for each, tensor in own.items()})

    return resealed(data, change)


def _as_array(tensor):
    return tensor.view(torch.int16).numpy().view(bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def resealed(data, change):
    """change may edit the header and the tensors."""
    header, tensors = json.loads(_split(data)[0]["__metadata__"]["kvpack"]), safetensors.torch.load(data)
    del header["checksum"]
    change(header, tensors)
    body = json.dumps(header)[1:]
    text = f'{{"checksum":"{hashlib.sha256(body.encode()).hexdigest()}",{body}'
    return safetensors.torch.save(tensors, {"kvpack": text})


def _split(data):
    end = 8 + struct.unpack("<Q", data[:8])[0]
    return json.loads(data[8:end]), data[end:]


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _mutate(root, rng):
    holder, key = rng.choice(list(_places(root)))
    old, way = holder[key], rng.random()
    if way < 0.1:
        del holder[key]
    elif way < 0.3 and isinstance(old, int | list):
        holder[key] = old * 2 if isinstance(old, list) else old + rng.choice([-1, 1])
    elif way < 0.33:
        holder[key] = json.loads('{"a":' * 150 + "1" + "}" * 150)
    elif way < 0.75 and isinstance(old, int | float | str):
        holder[key] = rng.choice(TEXTS if isinstance(old, str) else NUMBERS)
    else:
        holder[key] = json.loads(json.dumps(rng.choice(OTHERS + NUMBERS[:4] + TEXTS[:4])))

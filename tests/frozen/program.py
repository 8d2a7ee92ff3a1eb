"""A program written against the first release, commit ee6681c. Never change it: it stands for those of users.

Run it in an empty folder.
"""

import json
from pathlib import Path

import kvpack

FROZEN = Path(__file__).parent
MODEL = str(FROZEN / "model")
TEXT = "The Orrin ferry leaves at 7:40 from pier two. Captain Idra Vell has sailed it for nineteen years."
SHORT = {"max_new_tokens": 4, "temperature": 0.0, "top_p": 1.0, "stop": (), "seed": None}

model, tokenizer = kvpack.load_model(MODEL, revision=None, adapter=None, device="cpu", dtype="float32")
settings = {"ratio": 0.5, "max_size": None, "min_fidelity": None, "effort": "fast", "portable": False, "bits": 16}
settings |= {"questions": None, "keep_recent": 0, "part_tokens": None, "seed": 0, "system": None, "template_args": None}
pack = kvpack.build(model, tokenizer, text=TEXT, name="ferry", keep_text=True, fields={"shelf": 1}, **settings)
pack.save("ferry.safetensors", force=False)
pack = kvpack.load("ferry.safetensors")
pack.verify(model, tokenizer)
part = pack.parts[0]
assert (part.text, part.num_tokens, part.source.fields) == (TEXT, len(part.token_ids), {"shelf": 1})
assert sum(map(sum, part.slots_per_head())) == part.num_slots and len(part.kept_by_token()) == part.num_tokens
assert pack.file_bytes == Path("ferry.safetensors").stat().st_size and pack.fidelity == pack.header.fidelity
assert pack.append(model, tokenizer, "Dogs ride below.").parts[0].text.endswith("below.")

Path("docs").mkdir()
Path("docs/tram.txt").write_text("The Brack tram is driven by Osk.")
Path("r.jsonl").write_text(json.dumps({"id": "zebra", "text": "Zebras graze."}))
for status in ("built", "unchanged"):
    assert [each.status for each in kvpack.build_folder("docs", "packs", model=MODEL, keep_text=True)] == [status]
kvpack.build_folder("r.jsonl", "packs", records=True, include=(), exclude=(), prune=True, model=MODEL)
built = kvpack.build_file(document="docs/tram.txt", output="tram.safetensors", model=MODEL, ratio=1, force=False)
assert not built.replaced and kvpack.append_file(built.path, "docs/tram.txt").replaced

library = kvpack.Library("packs", max_memory=None)
assert library.paths == list(kvpack.find_packs("packs")) and not library.problems and library.num_parts == 2
assert library.search("Osk", top_k=1)[0].name == library.load(library.paths[0]).header.source.name == "tram.txt"
frozen = kvpack.load(FROZEN / "format-1-parts.safetensors")
for reader in (pack, kvpack.compose([pack, built.pack]), library, frozen):
    question = "Does Osk sail the ferry?"
    answer = reader.ask(model, tokenizer, question=question, messages=None, parts=None, top_k=None, **SHORT)
    stream = reader.stream(model, tokenizer, question, quote=False, exact=False, all_parts=False, **SHORT)
    assert "".join(stream) == answer.text and stream.sources == answer.sources
    assert reader.ask_many(model, tokenizer, questions=[question], **SHORT) == [answer]
    inputs = reader.prepare(model, tokenizer, [question])
    print(*model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :].tolist())
    chat = reader.chat(model, tokenizer, max_live_tokens=500, ratio=None, effort=None, top_k=None, resume=None)
    assert chat.ask(question, **SHORT) == answer
chat.add("When does the ferry leave?", "At 7:40.")
chat.save("talk.safetensors")
assert kvpack.load("talk.safetensors").chat(model, tokenizer).messages == chat.messages

questions = [kvpack.Question("Who is the captain?", ("Idra",))]
assert [each.kind for each in kvpack.evaluate(model, tokenizer, pack, questions).scores] == [
    "full",
    "pack",
    "cut",
    "none",
]
assert len(kvpack.sweep(model, tokenizer, TEXT, [0.5, 0.2], questions, effort="fast", bits=8).packs) == 2
kvpack.detach(model)
print(*pack.ask(model, tokenizer, "Why?", max_new_tokens=8, temperature=1.0, top_p=0.9, seed=1).token_ids)

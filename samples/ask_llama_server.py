"""Ask an exported pack through llama-server, with nothing but Python's own library.

python samples/ask_llama_server.py slots/handbook.txt.llama "Who started the company?" [http://127.0.0.1:9931]
"""

import json
import sys
import urllib.request
from pathlib import Path

state, question, server = [*sys.argv[1:], "http://127.0.0.1:9931"][:3]
manifest = json.loads(Path(f"{state}.json").read_text(encoding="utf-8"))


def post(route: str, **body: object) -> dict:
    with urllib.request.urlopen(server + route, json.dumps(body).encode()) as response:
        return json.load(response)


# The question stays text, whatever it holds. The 0 keeps the tokenizer from adding a space of its own, and is cut off.
anchor, tokens = (
    post("/tokenize", content="0" + text, parse_special=False)["tokens"]
    for text in ("", manifest["before"] + question.strip() + manifest["after"])
)
prompt = manifest["stand_ins"] + tokens[len(anchor) :] + manifest["closing"]

post("/slots/0?action=restore", filename=Path(state).name)
reply = post("/completion", prompt=prompt, id_slot=0, cache_prompt=True, n_predict=128, temperature=0)

# Never skip this. A server that has lost the slot reads the stand-ins as text, and answers all the same.
timings = reply["timings"]
if timings["cache_n"] != len(manifest["stand_ins"]):
    sys.exit("The server did not answer from the pack. Ask again.")
print(reply["content"])
print(f"({timings['cache_n']} cells from the pack, {timings['prompt_n']} tokens evaluated)", file=sys.stderr)

"""Build a pack, save it, load it, and ask it with a stock transformers model.

python samples/ask_from_python.py [MODEL]
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpack

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)
text = Path(__file__).with_name("handbook.txt").read_text(encoding="utf-8")

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "handbook.txt.safetensors")
    kvpack.build(model, tokenizer, text, ratio=0.2).save(path)

    pack = kvpack.load(path)
    print(f"{pack}, fidelity {pack.fidelity:.1%}")

    # The short way. Without a model, the session would load the pack's own.
    session = kvpack.Session(pack, model, tokenizer)
    question = "How many days of paid holiday do staff get?"
    print(session.ask(question, max_new_tokens=40).text)

    # Your own generate call. A list of questions is a batch, and all of them read one copy of the pack.
    inputs = session.prepare([question, "What is this document about?"])
    output = model.generate(**inputs, max_new_tokens=40, do_sample=False)
    for answer in tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True):
        print("-", answer)

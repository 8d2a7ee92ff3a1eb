"""Ask a folder of packs through LlamaIndex: python samples/with_llama_index.py packs/ "Who started the company?" """

import sys

import kvpack
from kvpack.integrations.llama_index import KvpackQueryEngine

folder, question = sys.argv[1:]
engine = KvpackQueryEngine(session=kvpack.Session(kvpack.Library(folder)), options={"max_new_tokens": 64})
response = engine.query(question)
print(response)
for node in response.source_nodes:
    print(f"{node.metadata['source']}: {node.metadata['quote']}")

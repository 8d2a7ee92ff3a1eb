"""Ask a folder of packs with OpenAI's own client (pip install openai).

kvpack serve packs/    # in another terminal
python samples/rag_with_openai.py "How long is the notice period?" [http://127.0.0.1:8000/v1]
"""

import os
import sys

from openai import OpenAI

question, url = [*sys.argv[1:], "http://127.0.0.1:8000/v1"][:2]
client = OpenAI(base_url=url, api_key=os.environ.get("KVPACK_API_KEY", "none"))

# "library" searches all packs. Any other name from client.models.list() asks that one.
stream = client.chat.completions.create(
    model="library", messages=[{"role": "user", "content": question}], max_tokens=128, stream=True
)
sources = next(stream).sources  # kvpack's additions to the protocol are in the first chunk and in the last.
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
for source in sources:
    print(f"Source: {source['name']}")
for citation in chunk.citations:
    print(f"{citation['name']} says: {citation['quote']!r}")

"""Ask a folder of packs through LangChain: python samples/with_langchain.py packs/ "Who started the company?" """

import sys

import kvpack
from kvpack.integrations.langchain import ChatKvpack, KvpackRetriever

folder, question = sys.argv[1:]
library = kvpack.Library(folder)
for document in KvpackRetriever(documents=library, k=2).invoke(question):
    print("Found:", document.metadata["source"])

reply = ChatKvpack(session=kvpack.Session(library), options={"max_new_tokens": 64}).invoke(question)
print(reply.text)
for citation in reply.response_metadata["citations"]:
    print(f"{citation['source']}: {citation['quote']}")

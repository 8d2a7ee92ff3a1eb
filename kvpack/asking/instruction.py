"""Tell the model how to answer. The instruction follows the document, so every stored pack gets it."""

INSTRUCTION = "Answer the question from the document above in one or two sentences."


def instructed(question: str) -> str:
    return f"{INSTRUCTION}\n\n{question}"

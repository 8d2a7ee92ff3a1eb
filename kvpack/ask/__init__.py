"""From a question to an answer: retrieve the parts, make a plan, and hand it to the engine."""

"""llama.cpp: its layers as a guest engine, and for its server a state file, checks and a client."""

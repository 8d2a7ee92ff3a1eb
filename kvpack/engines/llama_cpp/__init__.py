"""llama.cpp's state file, the checks of its model, and a client for its server."""

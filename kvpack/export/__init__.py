"""Portable packs in other engines: so far, llama.cpp. docs/llama-cpp.md says how and why."""

"""Models in llama.cpp's GGUF format: finding one by its name, and reading its files, design and vocabulary."""

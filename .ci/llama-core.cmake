# llama-cpp-python forces llama.cpp's common library on, which is slow to compile. kvpack calls only the core.
set(LLAMA_BUILD_COMMON OFF)

"""A GGUF file on llama.cpp, through `llama-cpp-python`."""

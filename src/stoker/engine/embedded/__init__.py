"""A program that behaves as llama-server, on the llama.cpp inside the xllamacpp wheel."""

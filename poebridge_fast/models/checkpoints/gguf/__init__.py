"""GGUF files, as llama.cpp's converter and quantiser write them."""

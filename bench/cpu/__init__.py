"""The native CPU path on real weights: beside llama.cpp, against float32, and on a prompt file."""

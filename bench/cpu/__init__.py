"""The native CPU path on real weights: beside llama.cpp, and against float32."""

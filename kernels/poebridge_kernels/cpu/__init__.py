"""Kernels for a CPU. They need no Triton."""

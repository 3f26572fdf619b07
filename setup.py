from glob import glob

from setuptools import Extension, setup

SOURCES = "kernels/poebridge_kernels/cpu/src"

# A plain shared library, which Python opens with ctypes. Where it does not compile, PyTorch runs instead.
NATIVE = Extension(
    "poebridge_kernels.cpu._native",
    sorted(glob(f"{SOURCES}/*.c")),
    depends=sorted(glob(f"{SOURCES}/*.h")),
    extra_compile_args=["-O3", "-g0", "-fopenmp", "-ffp-contract=off", "-fno-math-errno"],
    extra_link_args=["-fopenmp", "-lm"],
    py_limited_api=True,
    optional=True,
)

if __name__ == "__main__":
    setup(ext_modules=[NATIVE])

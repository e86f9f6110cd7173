"""The pixel stages and the patch network on a CUDA GPU.

The kernels are the CPU's functions, compiled for the GPU by numba's LLVM. The two therefore share
one implementation, and neither the CUDA toolkit nor a C compiler is needed.
"""

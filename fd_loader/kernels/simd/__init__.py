"""Explicit vector code for Numba, over generic LLVM vectors that lower to AVX-512, AVX2 or NEON.

A `kernel` is an ordinary Numba function and holds the loops. Its vector steps are `inline` functions: these run once,
while the kernel compiles, and every operation on a `Vector` emits an instruction. No float operation is fused or
reordered, so results equal NumPy's bit for bit.
"""

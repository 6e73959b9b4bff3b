"""Everything that Numba compiles: copies, transposes, casts and quantizers."""

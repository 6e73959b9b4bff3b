"""Which quantization a server asks for, and each method as lazy tensors."""

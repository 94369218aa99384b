"""What kernels are built on: the JIT policy, vector primitives and aligned memory."""

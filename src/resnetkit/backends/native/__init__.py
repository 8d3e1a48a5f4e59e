"""Our own CPU kernels, in fp32 and bf16. docs/kernels.md explains how they work."""

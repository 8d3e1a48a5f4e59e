"""Our own CPU kernels, in fp32 and bf16. README.md in this folder explains how they work.

From the top down:

    backend                 the `Backend`; `trial` decides whether it is the faster one
    training, inference     the modules that stand in for a network's own, if `supported`
    convolution, batch_norm,
    pointwise, pooling      one differentiable operation for each kernel
    jobs, library           the kernels' arguments, and the call into C++
    compiler                builds kernels/ on first use
"""

"""Our own CPU kernels, in fp32, bf16 and int16. README.md here explains how they work.

From the top down:

    backend                 the `Backend`; `trial` decides whether it is the faster one
    accelerated, replaying  anyone's module on the kernels, from a recording of its `forward`
    training, inference     the modules that stand in for a network's own, if `supported`
    convolution, batch_norm,
    pointwise, pooling      one differentiable operation for each kernel
    jobs, library           the kernels' arguments, and the call into C++
    builds                  compiles kernels/ into built/, when the package is built
"""

"""Compiling: record the tensor operations of one call, and replay them from C++, as a CUDA graph does on a GPU.

At our sizes the time goes to Python, autograd and dispatch, so plain loops of known length are enough, unfused. They
include no header of torch's, and so compile in seconds. Any operation without a loop here is replayed by torch.

compiled    a capture and its replay                 recording   one call, as a list of steps
program     memory for the steps, and their source   rewrites    operations in terms of simpler ones
toolchain   the C++ compiler and the cache           kernels     operations as loops
loops       the text of a loop, which may call prelude.h
"""

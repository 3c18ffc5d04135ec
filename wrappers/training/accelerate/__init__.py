"""Faster updates. A marked function is captured once and then replayed, on a CPU or a GPU, for as long as that is true.

graphed       the mark, and whether a run compiles     replayed      when to capture, check, or go eager
python_state  the Python values that it can reach      trace         one call's operations, to compare with another's
cuda_graphs   capturing on a GPU                       compiler/     capturing on a CPU
optimisers    optimisers that can be captured          gradients     the weights' gradients that a call needs and leaves
"""

"""CPU kernels, and the choice between them and torch.

Only `dispatch` and `tiled` can be imported without Numba, which is slow to import.
"""

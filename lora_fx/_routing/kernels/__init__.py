"""The routed product as Triton kernels, which read a bank where it lies.

`dispatch` says when they run, `trial` checks them on first use, `operators` shows them to torch,
`launch` sizes their grids, and `programs` is the code for the device. Only the last two import
Triton, and they are imported when a kernel first runs.
"""

"""The rules of each family of vendor kernels. Several packages ship the same kernels under other argument names."""

"""The kernels that `check_kernel` was developed on."""

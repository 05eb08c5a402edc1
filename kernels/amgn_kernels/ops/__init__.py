"""A folder for each op, with its checks, its reference and its kernels for each backend side by side."""

"""The micro-benchmarks, which `python -m amgn_kernels bench` and the cases in bench/ both run."""

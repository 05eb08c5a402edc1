"""The `amgn` distribution, which includes the kernel package."""

import runpy

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["amgn", "amgn.*"]), *find_packages("kernels"), *find_packages("train")],
    package_dir={"amgn": "amgn", "amgn_kernels": "kernels/amgn_kernels", "amgn_train": "train/amgn_train"},
    **runpy.run_path("kernels/build_native.py")["SETUP"],
)

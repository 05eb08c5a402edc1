"""The `amgn-kernels` distribution. Here csrc/ is a link to the repository's."""

import runpy

from setuptools import find_packages, setup

setup(packages=find_packages(), **runpy.run_path("build_native.py")["SETUP"])

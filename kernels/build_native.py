"""Builds csrc/ into plain shared libraries, which amgn_kernels loads with ctypes.

They use no torch or Python headers, so one build serves every supported torch.
Both distributions' setup.py use this.
AMGN_LIBRARIES limits the build to some of portable,avx2,avx512,cuda; AMGN_CXXFLAGS adds C++ flags.
"""

import copy
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

PACKAGE = "amgn_kernels.backends"
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma"]
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
CPU_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-Wall", *OPENMP]
EXTRA_FLAGS = os.environ.get("AMGN_CXXFLAGS", "").split()
CUDA_FLAGS = [
    *("-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"),
    *(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (80, 90)),
    "-gencode=arch=compute_75,code=compute_75",  # PTX, which the driver compiles for any other GPU.
]
NVCC = shutil.which("nvcc") or shutil.which(
    "nvcc", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
)


def files(pattern: str) -> list[str]:
    return sorted(map(str, Path("csrc").glob(pattern)))


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extensions(self) -> None:
        self.parallel = True
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        if not ext.name.endswith("_cuda"):
            apart = copy.copy(self)  # The instruction sets' object files have the same names.
            apart.build_temp = os.path.join(self.build_temp, ext.name)
            build_ext.build_extension(apart, ext)
            return
        target = Path(self.get_ext_fullpath(ext.name))
        newest = max(map(os.path.getmtime, [*ext.sources, *ext.depends]))
        if target.exists() and target.stat().st_mtime > newest and not self.force:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if subprocess.run([str(NVCC), *CUDA_FLAGS, *map(str, ext.sources), "-o", str(target)]).returncode:
            self.warn("nvcc failed, so the CUDA fallback is left out")


libraries = [
    Extension(
        f"{PACKAGE}.libamgn_{name}",
        files("cpu/*.cpp"),
        depends=files("**/*h"),
        extra_compile_args=CPU_FLAGS + flags + EXTRA_FLAGS,
        extra_link_args=OPENMP + EXTRA_FLAGS,
        language="c++",
        optional=True,
    )
    for name, flags in INSTRUCTION_SETS.items()
]
if NVCC:
    libraries.append(
        Extension(f"{PACKAGE}.libamgn_cuda", files("cuda/*.cu"), depends=files("**/*h"), optional=True)
    )
if wanted := os.environ.get("AMGN_LIBRARIES"):
    libraries = [library for library in libraries if library.name.rpartition("_")[2] in wanted.split(",")]

SETUP = {"ext_modules": libraries, "cmdclass": {"build_ext": BuildLibraries}}

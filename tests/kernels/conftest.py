import ctypes
import os
import subprocess
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from filelock import FileLock

from amgn_kernels import backends
from amgn_kernels.backends import cpp, cuda
from tests.kernels.cases import FUSED, HAS_TRITON, Target, host_build_command

collect_ignore = [] if HAS_TRITON else ["test_launches.py", "test_triton.py"]


@pytest.fixture(params=FUSED)
def backend_name(request):
    return request.param


@pytest.fixture
def target(backend_name, request):
    """A backend by name, so that no fallback can pass for it. Without a GPU, CUDA runs on host threads."""
    name, _, instruction_set = backend_name.partition("-")
    device = torch.device("cuda", 0) if name != "cpp" and torch.cuda.is_available() else torch.device("cpu")
    if name == "cuda" and device.type == "cpu":
        request.getfixturevalue("cuda_on_host")
    if name == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton 3.6")
    with ExitStack() as stack:
        if instruction_set:
            if instruction_set not in cpp.instruction_sets():
                pytest.skip(f"this processor lacks {instruction_set}")
            stack.enter_context(cpp.use_instruction_set(instruction_set))
        yield Target(name, device)


@pytest.fixture(params=backends.DTYPES, ids=["fp32", "fp16", "bf16"])
def dtype(request, target):
    if target.interpreted and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter refuses bfloat16")
    return request.param


@pytest.fixture(scope="session")
def host_library(tmp_path_factory):
    """Built once for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    library = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cuda_on_host.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            subprocess.run(host_build_command(library), check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture
def cuda_on_host(host_library, monkeypatch):
    """The "cuda" backend, with its kernels on host threads."""

    def call(function, arguments, device):
        assert getattr(host_library, function)(ctypes.byref(arguments), None) == 0

    monkeypatch.setattr(cuda, "refusal", lambda device, dtype: None)
    monkeypatch.setattr(cuda, "call", call)
    backends._choose.cache_clear()
    yield Target("cuda", torch.device("cpu"))
    backends._choose.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """Spares the interpreter two kinds of work that change no result."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not HAS_TRITON:
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction, InterpreterOptions, interpreter_builder

    # It patches all of Triton's language for each call of a device function. Once a launch is enough.
    launch, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def run(kernel, *args, **kwargs):
        patched.clear()
        patched.add(kernel.fn.__module__.partition(".")[0])  # All of ours use the same `tl`.
        return launch(kernel, *args, **kwargs)

    def patch_once(function, *args, **kwargs):
        module = function.fn.__module__
        if module in patched or module.partition(".")[0] in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(module)
        return call(function, *args, **kwargs)

    # It also works out whether each integer overflows, and outside its debug mode drops the answer.
    with (
        mock.patch.multiple(InterpretedFunction, run=run, __call__=patch_once),
        mock.patch.object(interpreter_builder, "options", InterpreterOptions(sanitize_overflow=False)),
    ):
        yield


@pytest.fixture(autouse=True)
def _poisoned_buffers(monkeypatch):
    """New buffers hold NaN, so that an element which no kernel writes cannot pass by luck."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        if type(tensor) is not torch.Tensor or torch.compiler.is_compiling():
            return tensor
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)

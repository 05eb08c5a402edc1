import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from amgn_kernels.runtime import torch_private

X = torch.ones(2)


def dual(function):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(X, X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda f: f(X), (False, False)),
        (lambda f: make_fx(f)(X), (True, False)),
        pytest.param(
            lambda f: torch.jit.trace(f, X, check_trace=False),
            (True, False),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 removed it"),
        ),
        (lambda f: torch.func.grad(f)(X), (True, True)),
        (dual, (False, True)),
    ],
)
def test_tracers_and_transforms_are_seen(run, expected):
    seen = []
    run(lambda x: seen.append((torch_private.is_traced(x), torch_private.is_transformed())) or x.sum())
    assert seen == [expected]


def test_a_batch_of_gradients_has_no_storage():
    x, seen = torch.ones(2, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda grad: seen.append(torch_private.has_storage(grad)))
    torch.autograd.grad(y, x, X, retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True, False]


def test_a_change_in_place_changes_the_version():
    x = torch.ones(2)
    assert torch_private.version(x) != torch_private.version(x[:1].add_(1))
    with torch.inference_mode():
        assert torch_private.version(torch.ones(2)) is None


def test_a_false_assertion_raises():
    torch_private.assert_async(torch.tensor(True), "never")
    with pytest.raises(RuntimeError, match="out of range"):
        torch_private.assert_async(torch.tensor(False), "out of range")


def test_only_the_tensors_of_a_nested_value_are_mapped():
    assert torch_private.map_tensors(len, {"a": (X, "text"), "b": [X]}) == {"a": (2, "text"), "b": [2]}


def test_copies_may_change_dtype_and_layout():
    sources = [torch.randn(2, 3).T, torch.randn(4).half()]
    targets = [torch.empty(3, 2, dtype=torch.bfloat16), torch.empty(4)]
    torch_private.copy_all(targets, sources)
    assert all(
        torch.equal(target, source.to(target)) for target, source in zip(targets, sources, strict=True)
    )

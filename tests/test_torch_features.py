"""The PyTorch plug-in together with PyTorch's other features, and its switch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import run_python
from plugin import assert_alike, both_ways, counted, routing_tiny_calls
from torch import func, nn

import convolt
import convolt.torch

FORWARD = {"convolution", "max_pool2d_with_indices", "avg_pool2d", "addmm"}


@pytest.fixture(autouse=True)
def everything():
    with routing_tiny_calls():
        yield
    assert not convolt.torch.is_enabled()


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.ConvTranspose2d(8, 4, 2, 2),
        nn.AvgPool2d(3), nn.Flatten(), nn.Linear(64, 5),
    )  # fmt: skip


def trained(model, x, forward=None):
    y = (forward or model)(x)
    return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))


def double_backward(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(model.parameters()))


def per_example_gradients(model, x):
    def loss(parameters, image):
        return func.functional_call(model, parameters, image[None]).square().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def on_another_default_device(model, x):
    with torch.device("meta"):
        return trained(model, x)


class Subclass(torch.Tensor):
    pass


FEATURES = {
    "autograd": trained,
    "double backward": double_backward,
    "grad and vmap": per_example_gradients,
    "jvp": lambda model, x: func.jvp(model, (x,), (torch.randn_like(x),)),
    "inference_mode": torch.inference_mode()(lambda model, x: model(x)),
    "checkpoint": lambda model, x: trained(
        model, x, lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    ),
    "trace": lambda model, x: torch.jit.trace(model, x[:1])(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "default device": on_another_default_device,
    "subclass": lambda model, x: trained(model, x.as_subclass(Subclass)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", FEATURES)
def test_feature(name):
    if name == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    assert_alike(*both_ways(lambda: FEATURES[name](network(), torch.randn(4, 3, 12, 12))))
    assert set(counted("routed")) >= FORWARD - {"addmm"} and not counted("passed")


@pytest.mark.parametrize("name", ["autograd", "grad and vmap", "jvp", "default device", "subclass"])
def test_feature_on_calls_that_are_passed_on(name):
    def call():
        with torch.device("cpu"):
            return FEATURES[name](network().bfloat16(), torch.randn(4, 3, 12, 12).bfloat16())

    assert_alike(*both_ways(call))
    assert counted("passed") and not counted("routed")


def test_autocast_keeps_its_dtype_and_kernels():
    def call():
        with torch.autocast("cpu"):
            return trained(network(), torch.randn(4, 3, 12, 12))

    actual, expected = both_ways(call)
    assert_alike(actual, expected)
    assert actual[0].dtype == torch.bfloat16 and set(counted("passed")) >= FORWARD


def test_compile():
    """Inductor asserts the strides of each result."""
    model, x = network(), torch.randn(4, 3, 12, 12)
    expected = trained(model, x)
    convolt.torch.stats(reset=True)
    with convolt.torch.accelerated():
        actual = trained(model, x, torch.compile(model, fullgraph=True))
    torch.testing.assert_close(actual, expected)
    assert set(counted("routed")) >= {"convolution", "convolution_backward"}


def test_the_compiler_does_not_trace_the_plug_in():
    """`backward` breaks the graph, and runs eagerly while the compiler watches for new frames."""
    graphs, model = [], network()

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step(x):
        model(x).sum().backward()

    convolt.torch.stats(reset=True)
    with convolt.torch.accelerated():
        step(torch.randn(4, 3, 12, 12))
    assert len(graphs) == 1 and "convolution_backward" in counted("routed")


def test_routed_calls_use_pytorchs_thread_count(monkeypatch, set_threads):
    seen, before = [], torch.get_num_threads()
    monkeypatch.setattr(convolt.backends.current(), "gemm", lambda *_: seen.append(convolt.get_num_threads()))
    set_threads(5)
    try:
        with convolt.torch.accelerated():
            for count in 1, 3:
                torch.set_num_threads(count)
                torch.mm(torch.ones(9, 9), torch.ones(9, 9))
    finally:
        torch.set_num_threads(before)
    assert seen == [1, 3] and convolt.get_num_threads() == 5


def test_many_calling_threads():
    model, batches = network(), torch.randn(16, 4, 3, 12, 12)
    with ThreadPoolExecutor(8) as pool:
        assert_alike(*both_ways(lambda: list(pool.map(lambda x: trained(model, x), batches))))
    assert counted("routed")["convolution"] == 32


def test_forked_data_loader_workers():
    code = """
        import torch, convolt.torch
        torch.set_num_threads(2)
        convolt.torch.enable()
        x, weight = torch.randn(4, 32, 40, 40), torch.randn(32, 32, 3, 3)
        expected = torch.conv2d(x, weight)  # starts the thread pool before the fork

        def collate(rows):
            convolt.torch.stats(reset=True)
            return torch.conv2d(x, weight), convolt.torch.stats()["convolution"]["routed"]

        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=600
        )
        print([torch.equal(y, expected) and routed for y, routed in loader])
        assert torch.equal(torch.conv2d(x, weight), expected)
    """
    assert run_python(code).stdout == "[1, 1, 1, 1]\n"


def test_the_switch_is_silent_and_leaves_pytorch_as_it_was():
    code = """
        import contextlib, torch
        from convolt.torch import _ROUTES, accelerated, disable, enable, stats

        def tables():
            return [torch._C._dispatch_dump_table(f"aten::{operator}") for operator in _ROUTES]

        def routes():
            torch.conv2d(torch.ones(1, 8, 9, 9), torch.ones(8, 8, 3, 3))
            return stats(reset=True)["convolution"] == {"routed": 1, "passed": 0}

        before = tables()
        disable()
        assert not routes()
        enable(), enable()
        with accelerated():
            assert routes() and tables() != before
        assert routes()
        disable()
        with contextlib.suppress(KeyError), accelerated():
            assert accelerated()(routes)() and routes()
            raise KeyError
        assert not routes() and tables() == before
        enable()  # and on it stays while Python exits
    """
    assert run_python(code, PYTHONWARNINGS="error").stderr == ""


def test_without_pytorch_the_error_gives_the_command():
    with pytest.raises(AssertionError, match=r'pip install ".\[torch\]"'):
        run_python("import sys; sys.modules['torch'] = None; import convolt.torch")

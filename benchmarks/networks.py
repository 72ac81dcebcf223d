"""The networks of `convolt.models` beside the same ones in PyTorch.

python benchmarks/networks.py [train infer memory fashion] [--data FOLDER] [--tiny]
"""

import argparse
import inspect
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import convolt
from convolt import data, models, nn, optim
from convolt.bench.cases import LAYOUTS, Array, Layout, arrange, normal_arrays
from convolt.bench.contenders import disagreement, tensors
from convolt.bench.timing import Call, compare, in_fair_process, pinned, wait_until_idle

LEARNING_RATE = 1e-5  # small, so that the weights stay ordinary however long they are timed
BATCH_SIZE = 64
MEMORY_FORMATS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}


@dataclass(frozen=True)
class Network:
    name: str
    batch: int
    channels: int
    side: int

    def __str__(self) -> str:
        return f"{self.name} {self.batch}x{self.channels}x{self.side}x{self.side}"

    def model(self) -> nn.Module:
        nn.manual_seed(0)
        return models.BUILDERS[self.name](in_channels=self.channels, size=self.side)

    def examples(self, layout: Layout) -> list[Array]:
        (x,) = normal_arrays((self.batch, self.channels, self.side, self.side))
        return [arrange(x, layout), np.arange(self.batch) % 10]


SMALL, VGG, TINY = Network("small", 64, 1, 28), Network("vgg", 32, 3, 32), Network("lenet", 4, 1, 28)
TRAINING = [Network("lenet", 64, 1, 28), SMALL, VGG, Network("resnet18", 8, 3, 224)]
INFERENCE = [Network("lenet", 256, 1, 28), SMALL, VGG, Network("resnet18", 1, 3, 224)]


class TorchResidual(torch.nn.Module):
    def __init__(self, body: torch.nn.Module, shortcut: torch.nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


def torch_layer(layer: nn.Module) -> torch.nn.Module:
    """The two libraries' layers have the same names and arguments."""
    if isinstance(layer, nn.Sequential):
        return torch.nn.Sequential(*map(torch_layer, layer))
    if isinstance(layer, nn.Residual):
        return TorchResidual(torch_layer(layer.body), torch_layer(layer.shortcut or nn.Identity()))
    arguments = {name: getattr(layer, name) for name in inspect.signature(type(layer)).parameters}
    if "bias" in arguments:
        arguments["bias"] = layer.bias is not None
    if "inplace" in arguments:
        arguments["inplace"] = True
    return getattr(torch.nn, type(layer).__name__)(**arguments)


def torch_model(model: nn.Module, layout: Layout) -> torch.nn.Module:
    twin = torch_layer(model)
    twin.load_state_dict({key: torch.tensor(value) for key, value in model.state_dict().items()})
    return twin.to(memory_format=MEMORY_FORMATS[layout])


def convolt_step(model: nn.Module, optimizer: optim.Optimizer, x: Array, labels: Array) -> Array:
    optimizer.zero_grad()
    logits = model(x)
    model.backward(nn.cross_entropy(logits, labels)[1], need_input_grad=False)
    optimizer.step()
    return logits


def torch_step(model: torch.nn.Module, optimizer, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    logits = model(x)
    torch.nn.functional.cross_entropy(logits, labels).backward()
    optimizer.step()
    return logits.detach()


def training_step(network: Network, library: str, layout: Layout) -> Call:
    model, examples = network.model(), network.examples(layout)
    if library == "convolt":
        return partial(
            convolt_step, model, optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9), *examples
        )
    twin = torch_model(model, layout)
    optimizer = torch.optim.SGD(twin.parameters(), LEARNING_RATE, momentum=0.9, fused=True)
    return partial(torch_step, twin, optimizer, *tensors(examples))


def inference(network: Network, library: str, layout: Layout) -> Call:
    model, (x, _) = network.model(), network.examples(layout)
    if library == "convolt":
        return partial(model.freeze(), x)
    return torch.inference_mode()(partial(torch_model(model, layout).eval(), *tensors([x])))


RUNS = [(library, layout) for library in ("convolt", "PyTorch") for layout in LAYOUTS]


def print_header(title: str, last: str) -> None:
    print(f"\n{title}\n{'':22}" + "".join(f"{' '.join(run):>14}" for run in RUNS) + f"{last:>10}")


def print_row(network: Network, figures: list[float]) -> None:
    """The ratio takes each library's better layout."""
    ratio = min(figures[2:]) / min(figures[:2])
    print(f"{network!s:22}" + "".join(f"{figure:14.2f}" for figure in figures) + f"{ratio:9.2f}x")


def time_networks(title: str, prepare, networks: list[Network]) -> None:
    print_header(title, "speed-up")
    for network in networks:
        calls = {run: prepare(network, *run) for run in RUNS}
        logits = [call() for call in calls.values()]
        if (error := disagreement(logits[:-1], logits[-1:] * 3)) > 1e-3:
            sys.exit(f"{network}: the logits differ by {error:.1e}")
        print_row(network, [1e3 * seconds for seconds in compare(calls, rounds=5, budget=0.1).values()])


def status_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def peak_mib(network: Network, library: str, layout: Layout) -> float:
    """What three steps add to the process at their peak, less the libraries' code that they page in."""
    step = training_step(network, library, layout)
    before = status_mib("RssAnon")
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    for _ in range(3):
        step()
    return status_mib("VmHWM") - status_mib("RssFile") - before


def memory(networks: list[Network]) -> None:
    """Once with the allocator as users have it, and once with every freed array returned to the system."""
    settings = "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"
    spawn = multiprocessing.get_context("spawn")
    usual = {name: value for name, value in os.environ.items() if name not in settings}
    for title, allocator in ("default allocator", {}), ("eager release", dict.fromkeys(settings, str(2**17))):
        print_header(f"Peak memory of training beyond the weights, MiB, {title}", "saving")
        with (
            patch.dict(os.environ, usual | allocator, clear=True),
            ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
        ):
            for network in networks:
                print_row(network, [pool.submit(peak_mib, network, *run).result() for run in RUNS])


def fashion(folder: Path | None, name: str, epochs: int) -> None:
    """`nn.fit`, and the same loop in PyTorch channels-last, from the same weights and prepared batches."""
    print(f"\n{name} on {folder or 'the digits'}, Adam, batches of {BATCH_SIZE}, epochs: {epochs}")
    (x, y), (x_test, y_test) = data.load(folder)
    network = Network(name, BATCH_SIZE, *x.shape[1:3])
    model = network.model()
    twin = torch_model(model, "NHWC")
    optimizer = torch.optim.Adam(twin.parameters(), fused=True)

    def batch(images: data.Images, rows: Array) -> torch.Tensor:
        return torch.from_numpy(images[rows]).to(memory_format=torch.channels_last)

    def batches(rows: Array) -> list[Array]:
        return np.split(rows, range(BATCH_SIZE, len(rows), BATCH_SIZE))

    def torch_fit() -> None:
        for epoch in range(epochs):
            for rows in batches(np.random.default_rng(epoch).permutation(len(x))):
                torch_step(twin, optimizer, batch(x, rows), torch.from_numpy(y[rows]))

    @torch.inference_mode()
    def torch_predict() -> Array:
        return torch.cat(
            [twin.eval()(batch(x_test, rows)) for rows in batches(np.arange(len(x_test)))]
        ).numpy()

    convolt_fit = partial(nn.fit, model, x, y, epochs=epochs, batch_size=BATCH_SIZE, seed=0, progress=False)
    loops = {
        "convolt": (convolt_fit, partial(nn.predict, model, x_test)),
        "PyTorch": (torch_fit, torch_predict),
    }
    for library, (fit, predict) in loops.items():
        wait_until_idle()
        with pinned(training_step(network, library, "NHWC")):
            start = time.perf_counter()
            fit()
            seconds = time.perf_counter() - start
        print(f"{library} {seconds:7.1f} s, test accuracy {np.mean(predict().argmax(1) == y_test):.1%}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help="default: all")
    parser.add_argument(
        "--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="default: Debian's"
    )
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    trained, frozen = ([TINY], [TINY]) if options.tiny else (TRAINING, INFERENCE)
    sections = {
        "train": partial(time_networks, "A training step with SGD, ms", training_step, trained),
        "infer": partial(time_networks, "Inference, frozen beside PyTorch's eval, ms", inference, frozen),
        "memory": partial(memory, trained),
        "fashion": partial(fashion, *(None, "lenet", 1) if options.tiny else (options.data, "small", 3)),
    }
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    torch.set_num_threads(convolt.get_num_threads())
    print(convolt.info())
    for name in options.sections or sections:
        sections[name]()
    return 0


if __name__ == "__main__":
    sys.exit(in_fair_process(main, sys.argv))

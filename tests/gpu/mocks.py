"""CuPy and PyTorch as the stand-in's GPUs would have them: device memory is the CPU's."""

import importlib.util
import sys
import time
from types import ModuleType, SimpleNamespace

import numpy as np
from builds import MODULE

FIRST_STREAM = 100  # as in standin/runtime.cpp


def load_extension(folder):
    spec = importlib.util.spec_from_file_location("convolt._cuda", f"{folder}/{MODULE}")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


class Device:
    current = 0

    def __init__(self, id):
        self.id = id

    def __enter__(self):
        self.previous, Device.current = Device.current, self.id

    def __exit__(self, *exception):
        Device.current = self.previous


class Pointer:
    def __init__(self, memory, offset=0):
        self.memory, self.offset, self.ptr = memory, offset, memory.ctypes.data + offset

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + offset)


class CupyArray:
    """Only what convolt may ask of a cupy.ndarray. Like it, this refuses to become a NumPy array."""

    def __init__(self, shape, dtype, memptr=None, strides=None):
        if memptr is None:
            self._host = np.empty(shape, dtype)
            self._host.reshape(-1).view(np.uint8)[...] = 0xFF  # NaNs
        else:
            self._host = np.ndarray(shape, dtype, memptr.memory, memptr.offset, strides)
        self.device = Device(Device.current)

    def _like(self, host):
        other = object.__new__(CupyArray)
        other._host, other.device = host, self.device
        return other

    def __getattr__(self, name):
        if name in ("shape", "strides", "ndim", "size", "dtype", "itemsize", "min", "max"):
            return getattr(self._host, name)
        if name in ("transpose", "swapaxes", "sum"):
            return lambda *arguments: self._like(getattr(self._host, name)(*arguments))
        raise AttributeError(name)

    @property
    def data(self):
        return Pointer(self._host)

    def __getitem__(self, index):
        return self._like(self._host[index])

    def __setitem__(self, index, value):
        self._host[index] = value._host if isinstance(value, CupyArray) else float(value)

    def __iadd__(self, other):
        self._host += other._host
        return self

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def set(self, host):
        self._host[...] = host

    def get(self, order="C"):
        return self._host.copy(order)


def mock_cupy():
    cupy = sys.modules["cupy"] = ModuleType("cupy")
    cupy.ndarray = cupy.empty = CupyArray
    cupy.cuda = SimpleNamespace(
        Device=Device,
        get_current_stream=lambda: SimpleNamespace(ptr=FIRST_STREAM + Device.current),
        runtime=SimpleNamespace(getDevice=lambda: Device.current, getDeviceCount=lambda: 2),
    )


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        self.finished = True

    def elapsed_time(self, end):
        assert end.finished
        return 1e3 * (end.time - self.time)


def mock_torch(patch):
    """Real tensors, of a subclass that claims to be on GPU 0. `patch` is pytest's monkeypatch."""
    import torch

    class CudaTensor(torch.Tensor):
        is_cuda = True
        device = "cuda:0"

        def get_device(self):
            return 0

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    def empty(*arguments, device=None, empty=torch.empty, **options):
        tensor = empty(*arguments, **options)
        return tensor.cuda() if device == "cuda:0" else tensor

    patch.setattr(torch, "empty", empty)
    patch.setattr(torch.Tensor, "cuda", lambda tensor: tensor.as_subclass(CudaTensor))
    patch.setattr(torch.cuda, "current_device", lambda: 0)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: FIRST_STREAM + device, raising=False)
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "get_device_name", lambda: "Stand-in")
    patch.setattr(torch.cuda, "Event", Event)
    patch.setattr(torch.backends.cudnn, "version", lambda: 0)  # cuDNN does not load under the sanitizer

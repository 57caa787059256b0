"""CPU tensors that claim to be on another device, and obey its rules for mixing devices and for NumPy.

A tensor is on the device if its storage is marked, so views follow their base.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from cola_kernels.cpu.runtime import extension
from cola_kernels.ops import backends, host

# These take tensors on several devices, and write to the first or to none.
COPIES = {"copy_", "_foreach_copy_", "__set__", "__setitem__", "module_load", "backward"}
MAY_MIX = {"_has_compatible_shallow_copy_type", "expand_as", "view_as", "grad", "__getitem__"}
# These return data on the device, and then sizes on the CPU.
PACKING = {"_pack_padded_sequence", "_pad_packed_sequence"}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_marked(tensor):
    return getattr(storage(tensor), "on_device", False)


def mark(tree):
    for tensor in tensors_in(tree):
        storage(tensor).on_device = True
    return tree


class Device(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        tensors = tensors_in((arguments, options))
        marked = any(map(is_marked, tensors))
        if name == "__get__" and marked:
            return self.attribute(function, *arguments)
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *arguments, **options)
        if options.get("device") is not None and name != "_parse_to":
            return self.create(function, arguments, options)
        if name in COPIES or not marked:
            return function(*arguments, **options)
        if name in ("numpy", "__array__") and not options.get("force"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if name in PACKING:
            data, sizes = function(*arguments, **options)
            return mark(data), sizes
        if name not in MAY_MIX and any(tensor.dim() and not is_marked(tensor) for tensor in tensors):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if name == "__getitem__" and not is_marked(arguments[0]):
            raise RuntimeError("indices should be on the CPU")
        return mark(function(*arguments, **options))

    def attribute(self, getter, tensor):
        kind = self.device.type
        answers = {"device": self.device, "is_cpu": False, "is_cuda": kind == "cuda", "is_mps": kind == "mps"}
        name = getattr(getter.__self__, "__name__", "")
        return answers[name] if name in answers else mark(getter(tensor))

    def place(self, tensor, source, on_device):
        if source is not None and on_device != is_marked(source) and storage(tensor) is storage(source):
            tensor = tensor.clone()
        if on_device and self.device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        return mark(tensor) if on_device else tensor

    def move(self, name, tensor, *arguments, copy=False, **options):
        if name != "to":
            return self.place(tensor, tensor, name == "cuda")
        device, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **options)
        if arguments and isinstance(arguments[0], Tensor) and is_marked(arguments[0]):
            device = self.device
        on_device = is_marked(tensor) if device is None else device.type == self.device.type
        copy |= on_device != is_marked(tensor)
        return self.place(tensor.to(dtype=dtype, copy=copy, memory_format=memory_format), tensor, on_device)

    def create(self, function, arguments, options):
        on_device = torch.device(options["device"]).type == self.device.type
        made = function(*arguments, **options | ({"device": "cpu"} if on_device else {}))
        return self.place(made, next(iter(tensors_in(arguments)), None), on_device)


@contextmanager
def pretending(device="cuda:0", capability=90, hip=None):
    """Within it, tensors can be made on that device and moved to it. The extension refuses them."""
    mode, apply = Device(torch.device(device)), BackwardCFunction.apply

    def backward(node, *grads):
        """Autograd leaves the mode, and makes its gradients out of its sight."""
        if any(map(is_marked, tensors_in(node.saved_tensors))):
            mark(grads)
        with mode:
            return apply(node, *grads)

    def on_the_host_only(function):
        def checked(*arguments):
            if not any(map(is_marked, tensors_in(arguments))):
                return function(*arguments)
            if function.__name__ == "run_online_short":  # which declines whatever is unusual
                return None
            raise ValueError("the extension was given a tensor on the device")

        return checked

    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(name="a stand-in", major=major, minor=minor, multi_processor_count=132)
    cuda = {
        "current_device": lambda: 0,
        "current_stream": lambda device=None: None,
        "device": lambda device: nullcontext(),
        "get_device_capability": lambda device=None: (major, minor),
        "get_device_name": lambda device=None: properties.name,
        "get_device_properties": lambda device=None: properties,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: None,
    }
    functions = {name: on_the_host_only(value) for name, value in vars(extension).items() if type(value) is type(len)}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.object(torch.version, "hip", hip))
        stack.enter_context(mock.patch.multiple(extension, **functions))
        stack.enter_context(mock.patch.object(BackwardCFunction, "apply", backward))
        stack.enter_context(mode)
        forget_devices()
        stack.callback(forget_devices)
        yield mode.device


def forget_devices():
    for module in backends, host:
        for value in vars(module).values():
            getattr(value, "cache_clear", int)()

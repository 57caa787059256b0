"""Every use of a private name of torch, so that a new release of it can break only this file."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import keystr as keystr
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_leaves_with_path as tree_leaves_with_path
from torch.utils._pytree import tree_map_only as tree_map_only


def is_eager(tensor: Tensor) -> bool:
    """Whether a call may skip the dispatcher, which costs several times as much as a small step."""
    if type(tensor) is not Tensor or tensor.is_meta or torch.compiler.is_compiling():
        return False
    C = torch._C  # a dispatch mode, torch.jit.trace and torch.func would each miss a call that went round them
    return not (C._len_torch_dispatch_stack() or C._is_tracing() or C._are_functorch_transforms_active())


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under torch.func.jvp."""
    return forward_ad._current_level >= 0


def in_data_parallel() -> bool:
    """Whether a DistributedDataParallel module's forward pass is running."""
    return DistributedDataParallel._active_ddp_module is not None


def own_tensors(module: torch.nn.Module) -> dict[str, Any]:
    """A module's Parameters and buffers, without its children's. Many times quicker than `named_parameters`."""
    return {**module._parameters, **module._buffers}


def version_of(tensor: Tensor) -> int:
    """The count of changes in place. A tensor made in inference mode has none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autocast() -> bool:
    """Whether autocast is on for any kind of device. Several times quicker than asking about one."""
    return torch._C._is_any_autocast_enabled()


def apply_directly(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply` for an eager call, without the microseconds that it spends looking for torch.func's tensors."""
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def outside_graphs(function: Any) -> Any:
    """As torch.compiler.disable, but it imports the compiler only when the function is first called."""
    return torch._disable_dynamo(function)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def replica(module: Any, of_child: Callable[[torch.nn.Module], torch.nn.Module]) -> torch.nn.Module:
    """An uncompiled module with the same tensors and hooks, attributes of its own, and `of_child` of each child."""
    module = vars(module)["_modules"].get("_orig_mod", module)
    twin = object.__new__(type(module))
    children = {name: None if child is None else of_child(child) for name, child in module._modules.items()}
    vars(twin).update(vars(module), _modules=children, _compiled_call_impl=None)
    return twin

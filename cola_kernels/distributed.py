"""Online learning on several processes: each rank learns on its own data, and every so often all take the average.

`RNN` needs none of this, since it works under DistributedDataParallel. The online layers do, since they update their
weights in place and leave no gradient to be reduced.
"""

import torch
import torch.distributed as dist

from cola_kernels.nn.base import OnlineModule
from cola_kernels.spec.checks import check_size


class Averager:
    """Keeps a module's weights and statistics in step across the ranks of `group`, by default all of them.

    Making one gives every rank the first rank's values. Call `step` after each `learn`, equally often on all ranks.
    """

    def __init__(self, module: torch.nn.Module, period: int = 1, group: "dist.ProcessGroup | None" = None) -> None:
        self.module, self.period, self.group = module, check_size("period", period), group
        self.steps = 0
        if not dist.is_initialized():
            raise RuntimeError("there is no process group; call torch.distributed.init_process_group first")
        tensors = self._tensors()
        self._check_alike(tensors)
        for tensor in tensors:
            dist.broadcast(tensor, group=group, group_src=0)
        torch.autograd.graph.increment_version(tensors)
        for layer in module.modules():
            if isinstance(layer, OnlineModule):
                layer.has_averager = True

    def step(self) -> bool:
        """Averages at every `period`-th call, and says whether it did."""
        self.steps += 1
        if due := self.steps % self.period == 0:
            self.average()
        return due

    def average(self) -> None:
        """Averages now, as is needed at the end and before scoring or saving."""
        # torch's PeriodicModelAverager would skip all of these, because they have no gradient.
        from torch.distributed.algorithms.model_averaging.utils import average_parameters

        tensors = self._tensors()
        # It points its arguments at new memory. The copy back keeps views and CUDA graphs of the weights valid.
        means = [tensor.detach() for tensor in tensors]
        average_parameters(iter(means), self.group)  # type: ignore[arg-type]
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean)

    def _tensors(self) -> list[torch.Tensor]:
        tensors = *self.module.parameters(), *self.module.buffers()
        return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]

    def _check_alike(self, tensors: list[torch.Tensor]) -> None:
        """A collective on tensors of different sizes would hang or abort."""
        own = [(list(tensor.shape), str(tensor.dtype)) for tensor in tensors]
        layouts = [own] * dist.get_world_size(self.group)
        dist.all_gather_object(layouts, own, self.group)
        for rank, layout in enumerate(layouts):
            if layout != layouts[0]:
                raise ValueError(f"rank {rank}'s module has the tensors {layout}, expected rank 0's {layouts[0]}")

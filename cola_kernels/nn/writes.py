"""Lets a weight that the user has set to 0 be 0 in learning too.

The weights that learn are the Parameters plus their leads, so whatever is written into a Parameter moves both. But a
synapse that is pruned or clamped after every call would live on in its lead.
"""

import torch
from torch import Tensor

from cola_kernels.spec.design import Design
from cola_kernels.torch_private import version_of


class Writes:
    """Learning raises the versions of a weight and of its lead alike. If they drift apart, the user has written."""

    def __init__(self, design: Design) -> None:
        names = [spec.name for spec in design.tensors if spec.is_weight and design.averaged]
        self.pairs = [(name, f"{name}_lead") for name in names]
        self.seen: dict[str, tuple[int, int]] = {}  # by weight: which lead it had, and how far their versions differed

    def follow(self, tensors: dict[str, Tensor]) -> None:
        for name, lead_name in self.pairs:
            weight, lead = tensors.get(name), tensors[lead_name]
            if weight is None:
                continue
            lead_id, drift = id(lead), version_of(weight) - version_of(lead)
            last = self.seen.get(name)
            if last == (lead_id, drift):
                continue
            if last is not None and last[0] == lead_id and weight.shape == lead.shape:
                with torch.no_grad():
                    lead.masked_fill_(weight == 0, 0)
            self.seen[name] = lead_id, version_of(weight) - version_of(lead)

"""One direction of one layer on a back end's scans: what whole passes and whole windows have in common."""

from typing import NamedTuple

import torch
from torch import Tensor

from cola_kernels.cells import Cell
from cola_kernels.spec.scan import Cola, Deltas, Scan, Scans, Tape


def planes_of(cell: Cell, h: Tensor, private: list[Tensor]) -> Tensor:
    """h [B, H] and the private planes as one fresh [planes, B, U]."""
    return torch.stack([*h.chunk(cell.outputs, dim=1), *private])


def outputs_in(cell: Cell, planes: Tensor) -> Tensor:
    """A fresh h [B, H]."""
    return torch.cat(list(planes[: cell.outputs]), dim=1)


def by_recurrent_sum(deltas: Deltas) -> Tensor:
    return deltas.d if deltas.d_recurrent is None else deltas.d_recurrent


def allocate_deltas(scan: Scan, outputs: Tensor) -> Deltas:
    cell, sums = scan.cell, (len(outputs), scan.cell.gates * scan.units)
    return Deltas(
        d=outputs.new_empty(sums),
        d_recurrent=outputs.new_empty(sums) if cell.separate_sums else None,
        constants=outputs.new_empty(len(cell.constants), scan.rows, scan.units) if cell.constants else None,
    )


class Direction(NamedTuple):
    scans: Scans
    scan: Scan
    tape: Tape
    w_hh: Tensor | None

    def forward(self, x: Tensor, planes: Tensor) -> None:
        self.scans.forward_scan(self.scan, x, self.w_hh, planes, self.tape)

    def backward(self, g: Tensor | None, planes: Tensor) -> Deltas:
        deltas = allocate_deltas(self.scan, self.tape.outputs)
        self.scans.backward_scan(self.scan, self.tape, g, self.w_hh, planes, deltas)
        return deltas

    def cola(self, g: Tensor, cola: Cola) -> Deltas:
        deltas = allocate_deltas(self.scan, self.tape.outputs)
        self.scans.cola_scan(self.scan, self.tape, g, cola, deltas)
        return deltas

    def moved_traces(self, traces: Tensor, h_before: Tensor | None, u: Tensor) -> Tensor:
        """E <- F_0 E + sum over t of (F_t X_t) z_t, where F_t is the last planes' derivative by those of step t.

        A backward scan without W_hh, started from one traced plane, gives that plane's F_t X_t and F_0.
        `h_before` [N, H] and `u` [N, D] make up z; `traces` is laid out as in `spec.scan.Layer`.
        """
        cell, T, B = self.scan.cell, self.scan.steps, self.scan.rows
        z = torch.cat([*([] if h_before is None else [h_before]), u, u.new_ones(T * B, 1)], dim=1)
        z = z.view(T, B, -1).permute(1, 2, 0)
        Z, split = z.shape[1], 0 if h_before is None else h_before.shape[1]
        moved = torch.empty_like(traces, memory_format=torch.contiguous_format)
        for plane, new in zip(cell.traced, moved.unbind(1), strict=True):
            F = u.new_zeros(cell.outputs + len(cell.state), B, self.scan.units)
            F[plane].fill_(1)
            deltas = self._replace(w_hh=None).backward(None, F)

            torch.mul(traces[:, 0], F[cell.traced[0], :, None], out=new)
            for other in range(1, len(cell.traced)):
                new.addcmul_(traces[:, other], F[cell.traced[other], :, None])
            by_weights = new[:, : Z * cell.gates].view(B, Z, -1)
            for rows, d in (slice(split), by_recurrent_sum(deltas)), (slice(split, Z), deltas.d):
                by_weights[:, rows].baddbmm_(z[:, rows], d.view(T, B, -1).transpose(0, 1))
            if deltas.constants is not None:
                new[:, Z * cell.gates :] += deltas.constants.transpose(0, 1)
        return moved

    def credit_before(self, traces: Tensor, by_planes: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients by [W_hh W_xh b] transposed and by the constants, from that by the first planes."""
        cell, units = self.scan.cell, self.scan.units
        by_traced = torch.stack([by_planes[plane] for plane in cell.traced], dim=1)
        credit = (traces * by_traced[:, :, None]).sum((0, 1))
        weights = len(credit) - len(cell.constants)
        return credit[:weights].view(-1, cell.gates * units), credit[weights:]

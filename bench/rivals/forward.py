"""The paper's rivals that the kernels lack. They update at every step, and their gradients are in closed form.

B rows, H units, and P = H + D + 1 entries of pre = [h_prev u 1]. W is [P, H], so that h = tanh(pre W).
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

import cola_kernels as ck
from bench.rivals.learner import Batch, Learner


class OneStep(Learner):
    """BPTT truncated at one step. The rivals differ from it in `credit` or `update`."""

    def __init__(self, net: ck.OnlineRNN) -> None:
        self.W, self.V = net.weight_l0, net.readout
        super().__init__(net, [self.W, self.V])

    def learn(self, batch: Batch) -> None:
        if not batch.continues:
            self.start(batch.inputs.shape[1])
        for u, y, w in zip(batch.inputs, batch.targets, batch.weights.tolist(), strict=True):
            self.W.grad, self.V.grad = self.gradients(u, y, w)
            self.update()

    def start(self, rows: int) -> None:
        self.h = self.W.new_zeros(rows, self.W.shape[1])
        self.one = self.W.new_ones(rows, 1)

    def gradients(self, u: Tensor, y: Tensor, w: float) -> tuple[Tensor, Tensor]:
        """Makes a step, and estimates the gradients of its loss, averaged over rows."""
        pre = torch.cat([self.h, u, self.one], 1)
        self.h = (pre @ self.W).tanh_()
        post = torch.cat([self.h, self.one], 1)
        o = post @ self.V.T
        e = o - y if self.net.loss == "mse" else o.softmax(1).scatter_add_(1, y[:, None], -self.one)
        e *= w / len(e)
        return self.credit(pre, 1 - self.h.square(), e @ self.V[:, :-1]), e.T @ post

    def credit(self, pre: Tensor, slope: Tensor, g: Tensor) -> Tensor:
        """W's gradient, from the gradient g of what the readout reads."""
        return pre.T @ (slope * g)

    def update(self) -> None:
        self.optimizer.step()


class SnAp1(OneStep):
    """Menick et al., 2021: RTRL that keeps only a unit's effect on itself. Exact when W_hh is diagonal."""

    def start(self, rows: int) -> None:
        super().start(rows)
        self.trace = None  # so that the old one and the new are not held together
        self.trace = self.W.new_zeros(self.W.shape[1], rows, len(self.W))  # each unit's derivative by its own weights

    def credit(self, pre: Tensor, slope: Tensor, g: Tensor) -> Tensor:
        self.trace.mul_((slope * self.W.diagonal()).T[..., None]).addcmul_(slope.T[..., None], pre)
        return (g.T.contiguous()[:, None] @ self.trace)[:, 0].T.contiguous()


class UORO(OneStep):
    """Tallec and Ollivier, 2018: RTRL with each row's dh/dW estimated as left x right. Exact in the mean."""

    def start(self, rows: int) -> None:
        super().start(rows)
        self.right = None  # so that the old one and the new are not held together
        self.left, self.right = torch.zeros_like(self.h), self.W.new_zeros(rows, *self.W.shape)

    def credit(self, pre: Tensor, slope: Tensor, g: Tensor) -> Tensor:
        def norm(rows: Tensor) -> Tensor:
            return vector_norm(rows.flatten(1), dim=1, keepdim=True) + 1e-7

        pushed = slope * (self.left @ self.W[: self.W.shape[1]])
        past = ((g * pushed).sum(1) @ self.right.flatten(1)).view_as(self.W)
        signs = torch.randint_like(g, 2) * 2 - 1
        # Balancing the factors' norms makes the variance least.
        old, new = (norm(self.right) / norm(pushed)).sqrt(), (norm(pre) * norm(slope) / norm(signs)).sqrt()
        self.left = old * pushed + new * signs
        self.right.div_(old[..., None]).addcmul_(pre[..., None], (signs * slope / new)[:, None])
        return past + super().credit(pre, slope, g)


class FPTT(OneStep):
    """Kag and Saligrama, 2021: each step's loss, plus alpha / 2 |W - mean|^2 - dual . W, which ties steps together."""

    def __init__(self, net: ck.OnlineRNN, alpha: float = 0.1) -> None:
        super().__init__(net)
        self.alpha = alpha
        self.tied = [(weight, weight.clone(), torch.zeros_like(weight)) for weight in (self.W, self.V)]

    def update(self) -> None:
        for weight, mean, dual in self.tied:
            weight.grad.add_(weight - mean, alpha=self.alpha).sub_(dual)
        super().update()
        for weight, mean, dual in self.tied:
            dual.sub_(weight - mean, alpha=self.alpha)
            mean.lerp_(weight, 0.5).sub_(dual, alpha=0.5 / self.alpha)

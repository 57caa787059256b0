"""The numbers that steer learning, and that may change between calls."""

from typing import NamedTuple


class Settings(NamedTuple):
    lr: float = 0.012
    weight_decay: float = 2e-4
    readout_lr_ratio: float = 1.0
    readout_decay: float = 0.0  # kappa
    rho_alpha: float = 0.995
    rho_mu: float = 0.98
    alpha_max: float = 0.99
    mu_max: float = 0.9

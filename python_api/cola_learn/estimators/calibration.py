"""From class scores to probabilities that are right as often as they claim."""

import numpy as np

from cola_learn.estimators.common import product

SMOOTHING = 0.25  # mistakes that are presumed beside those seen, so that a few faultless answers do not give certainty
LEAST_SLOPE = 0.05  # as a share of the usual one
NEWTON_STEPS = 30


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def calibrate(
    scores: np.ndarray, ids: np.ndarray, weight: np.ndarray, usual_slope: float, bias_penalty: float
) -> tuple[float, np.ndarray]:
    """The slope and the biases for which softmax(slope * scores + biases) best predicts `ids`.

    `scores`, [n, K], must come from a model that had not learnt those rows. The biases have a Gaussian prior
    whose precision is `bias_penalty`.
    """
    n, K = scores.shape
    if not n:
        return usual_slope, np.zeros(K)
    weight = weight / weight.mean()
    scores = usual_slope * (scores - scores.mean(1, keepdims=True))
    # A presumed mistake goes to the strongest wrong class.
    rival = np.where(np.arange(K) == ids[:, None], -np.inf, scores).argmax(1)
    doubt = SMOOTHING / (n + 2 * SMOOTHING)
    targets = np.zeros((n, K))
    targets[np.arange(n), ids] = 1 - doubt
    targets[np.arange(n), rival] = doubt
    # The parameters are the biases and then the slope, with a Gaussian prior.
    prior = np.append(np.zeros(K), 1.0)
    stiffness = np.append(np.full(K, bias_penalty), 0.1)

    def loss(parameters: np.ndarray) -> float:
        p = softmax(parameters[-1] * scores + parameters[:-1])
        return -weight @ (targets * np.log(p + 1e-300)).sum(1) + stiffness @ (parameters - prior) ** 2 / 2

    parameters, least = prior, loss(prior)
    for _ in range(NEWTON_STEPS):
        p = softmax(parameters[-1] * scores + parameters[:-1])
        weighted = weight[:, None] * p
        errors = weighted - weight[:, None] * targets
        centred = scores - (p * scores).sum(1, keepdims=True)
        gradient = np.append(errors.sum(0), (errors * scores).sum()) + stiffness * (parameters - prior)
        hessian = np.diag(stiffness + np.append(weighted.sum(0), (weighted * centred**2).sum()))
        hessian[:K, :K] -= product(weighted.T, p)
        hessian[:K, K] = hessian[K, :K] = (weighted * centred).sum(0)
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-4:
            break
        for size in 0.5 ** np.arange(12):
            trial = parameters - size * step
            trial[-1] = max(trial[-1], LEAST_SLOPE)
            if (value := loss(trial)) < least:
                parameters, least = trial, value
                break
        else:
            break
    return usual_slope * parameters[-1], parameters[:-1]

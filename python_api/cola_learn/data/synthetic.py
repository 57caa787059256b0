"""Made-up data."""

import numpy as np


def adding(count: int, length: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs [count, length, 2]: values from U(0, 1), and a marker in each half. Targets [count, 1]: the marked sum."""
    rng = np.random.default_rng(seed)
    inputs = np.zeros((count, length, 2), np.float32)
    inputs[..., 0] = rng.random((count, length), np.float32)
    marked = np.arange(count)[:, None], rng.integers([0, length // 2], [length // 2, length], (count, 2))
    inputs[(*marked, 1)] = 1
    return inputs, inputs[(*marked, 0)].sum(1, keepdims=True)


def delayed_xor(count: int, length: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs [count, length, 2]: a sign at the first step, noise, and a sign at the last. The class: do they differ?

    Before the last step, nothing that the network has seen says anything about the class.
    """
    rng = np.random.default_rng(seed)
    inputs, signs = np.zeros((count, length, 2), np.float32), rng.choice([-1, 1], (count, 2))
    inputs[:, [0, -1], 0] = signs
    inputs[:, 1:-1, 1] = rng.standard_normal((count, length - 2), np.float32)
    return inputs, (signs[:, 0] != signs[:, 1]).astype(np.int64)


def copy(count: int, delay: int, seed: int, symbols: int = 8, items: int = 5) -> tuple[np.ndarray, np.ndarray]:
    """Ids [count, delay + 2 items]: the items, `delay` blanks, and a cue for each item. Targets: the items.

    The symbols' ids come first, then the cue's, then the blank's.
    """
    targets = np.random.default_rng(seed).integers(symbols, size=(count, items))
    inputs = np.full((count, delay + 2 * items), symbols + 1, np.uint8)
    inputs[:, :items] = targets
    inputs[:, -items:] = symbols
    return inputs, targets


def evidence(count: int, length: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Spikes [count, length, 40], after the task of Bellec et al. (2020). The class: which side had more of 7 cues?

    A cue lasts 4 steps, on the left or the right 10 channels, and one starts every 6 steps. The third 10 channels are
    noise, and the fourth fire in the last 10 steps, to ask for the answer.
    """
    rng = np.random.default_rng(seed)
    sides, spikes = rng.integers(2, size=(count, 7)), np.zeros((count, length, 4, 10), np.uint8)
    for cue in range(7):
        spikes[np.arange(count), 6 * cue : 6 * cue + 4, sides[:, cue]] = rng.random((count, 4, 10)) < 0.4
    spikes[:, :, 2] = rng.integers(20, size=(count, length, 10), dtype=np.uint8) == 0
    spikes[:, -10:, 3] = rng.random((count, 10, 10)) < 0.4
    return spikes.reshape(count, length, 40), (sides.sum(1) > 3).astype(np.int64)


def lorenz(steps: int, dt: float = 0.02, settle: int = 1000) -> np.ndarray:
    """[steps, 3]: the Lorenz system (10, 28, 8/3) by RK4, after `settle` steps. Each coordinate is standardised."""

    def slope(x: float, y: float, z: float) -> tuple[float, float, float]:
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    def moved(point: tuple[float, ...], by: tuple[float, ...], time: float) -> tuple[float, float, float]:
        return point[0] + time * by[0], point[1] + time * by[1], point[2] + time * by[2]

    path = [(1.0, 1.0, 1.0)]
    for _ in range(settle + steps):
        point = path[-1]
        a = slope(*point)
        b = slope(*moved(point, a, dt / 2))
        c = slope(*moved(point, b, dt / 2))
        d = slope(*moved(point, c, dt))
        path.append(moved(moved(moved(moved(point, a, dt / 6), b, dt / 3), c, dt / 3), d, dt / 6))
    values = np.array(path[-steps:])
    return ((values - values.mean(0)) / values.std(0)).astype(np.float32)

"""One channel's running level and scale. `channel` is a record of spec.forecast.CHANNEL."""

import numpy as np

CLIP = 5  # in units of the scale, or of the level's deviation
WILD = 20  # likewise: a sample this far out may be a glitch
PATIENCE = 32  # steps of a gap or of one value, after which the regressions rest


def clamp(x: float, limit: float) -> float:
    return min(limit, max(-limit, x))


def push(values: np.ndarray, value: float) -> None:
    values[1:] = values[:-1]
    values[:1] = value


def is_idle(channel: np.void) -> bool:
    return channel["missing"] > PATIENCE or channel["repeats"] > PATIENCE


def linear_terms(channel: np.void, changes: np.ndarray) -> np.ndarray:
    """[1, level, changes...] in the channel's units."""
    level = (channel["last"] - channel["mean"]) / np.sqrt(channel["variance"]) if channel["variance"] else 0
    scaled = changes / np.sqrt(channel["power"]) if channel["power"] else 0 * changes
    return np.clip([1, level, *scaled], -CLIP, CLIP)


def doubts(channel: np.void, y: float) -> bool:
    """Whether a wild sample counts as a gap. Once the next sample confirms a jump, jumps are followed at once."""
    far_from_last = (y - channel["last"]) ** 2 > WILD**2 * channel["power"]
    far_from_mean = (y - channel["mean"]) ** 2 > WILD**2 * channel["variance"]
    if channel["jumped"]:
        channel["follows_jumps"] = abs(y - channel["jump_to"]) < abs(y - channel["jump_from"])
        channel["jumped"] = False
    elif channel["moves"] >= 8 and far_from_last and far_from_mean:
        channel["jumped"], channel["jump_from"], channel["jump_to"] = True, channel["last"], y
    return channel["jumped"] and not channel["follows_jumps"]


def sequel(channel: np.void) -> float:
    """The change that has followed the clipped part of earlier changes."""
    return channel["sequel_sum"] / (channel["sequel_weight"] + 100) * channel["excess"]


def track_sequel(channel: np.void, surprise: float) -> None:
    if excess := channel["excess"]:
        weight = min(excess**2 / channel["power"], 1000)
        channel["sequel_sum"] = 0.95 * channel["sequel_sum"] + weight * clamp(surprise / excess, 1)
        channel["sequel_weight"] = 0.95 * channel["sequel_weight"] + weight


def track_scale(channel: np.void, change: float) -> None:
    """A run of changes far below the scale starts the statistics afresh."""
    square, power = change**2, channel["power"]
    if WILD**2 * square < power:
        channel["quiet_moves"] += 1
        channel["quiet_power"] += (square - channel["quiet_power"]) / channel["quiet_moves"]
    else:
        channel["quiet_moves"] = channel["quiet_power"] = 0
    channel["moves"] += 1
    clipped = min(square, CLIP**2 * power) if power else square
    channel["power"] += max(0.003, 1 / channel["moves"]) * (clipped - power)
    if channel["quiet_moves"] >= min(max(channel["moves"] / 2, 6), 128):
        channel["power"], channel["moves"] = channel["quiet_power"], channel["quiet_moves"]
        channel["quiet_moves"] = channel["samples"] = 0


def track_level(channel: np.void, y: float) -> None:
    channel["samples"] += 1
    rate, away = max(0.002, 1 / channel["samples"]), y - channel["mean"]
    if channel["power"] and channel["samples"] > 1:
        away = clamp(away, WILD * np.sqrt(channel["variance"] + channel["power"]))
    channel["mean"] += rate * away
    channel["variance"] = (1 - rate) * (channel["variance"] + rate * away**2)


def advance(channel: np.void, changes: np.ndarray, y: float, drift: float, real: bool) -> None:
    """Moves on by one step, to y or, where that is NaN, by `drift`. `real` is false where y is itself a forecast."""
    change = drift if np.isnan(y) else y - channel["last"] if channel["samples"] else 0
    push(changes, clamp(change, CLIP * np.sqrt(channel["power"])) if channel["power"] else change)
    channel["excess"] = 0 if channel["missing"] else change - changes[0]
    if np.isnan(y):
        channel["last"] += change
        channel["missing"] += 1
        return
    if real:
        if channel["samples"] and y != channel["last_sample"]:
            track_scale(channel, (y - channel["last_sample"]) / np.sqrt(1 + channel["missing"]))
        channel["last_sample"] = y
    channel["last"], channel["missing"] = y, 0
    channel["repeats"] = 0 if change else channel["repeats"] + 1
    if not is_idle(channel):
        track_level(channel, y)

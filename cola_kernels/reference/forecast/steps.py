"""One step of learning, and one step of a forecast of many. A view is a record of Sizes.view_type()."""

from typing import NamedTuple

import numpy as np

from cola_kernels.reference.forecast import channel as channels
from cola_kernels.reference.forecast import experts
from cola_kernels.reference.forecast.channel import CLIP
from cola_kernels.spec import forecast as spec
from cola_kernels.spec.forecast import FIRST_MODEL, REHEARSED, State


class Guess(NamedTuple):
    """One channel's forecasts of its next sample."""

    values: np.ndarray  # of each expert; an absent one's is that of no change
    present: np.ndarray
    regime: int
    shares: np.ndarray
    forecast: float
    terms: dict[str, np.ndarray]  # of each regression that runs
    baselines: dict[int, float]  # of each level model that is fitted


def update(state: State, samples: np.ndarray, net_rate: float) -> np.ndarray:
    outputs, views = state.sizes.outputs, state.parts["views"]
    forecasts = np.empty((len(samples), outputs))
    for forecast, sample in zip(forecasts, samples.astype(float), strict=True):
        # Every STRIDE steps a rehearsal branches off. It forecasts on, one step with each sample, which scores it.
        for rehearsal in range(len(views) - 1):
            if (since_first := state.seen - rehearsal % spec.REHEARSALS * spec.STRIDE) >= 0:
                done = since_first % REHEARSED
                if done == 0:
                    views[1 + rehearsal] = _branch(state, blind=rehearsal >= spec.REHEARSALS)
                outside = sample[outputs:] if rehearsal < spec.REHEARSALS else None
                _rollout_step(state, views[1 + rehearsal], state.seen - done, done + 1, outside, truth=sample)

        _run_net(state, state.live)
        for c in range(outputs):
            guess = _guess(state, state.live, c, state.seen, 1)
            forecast[c] = guess.forecast
            _learn(state, c, guess, sample[c], net_rate)
        _advance_outside(state, state.live, sample[outputs:], real=True, bounded=True)
        state.parts["history"][:, state.seen % spec.HISTORY] = sample
        state.seen += 1
    return forecasts


def predict(state: State, steps: int, outside: np.ndarray | None, growth: np.ndarray | None) -> np.ndarray:
    view = _branch(state, blind=False)
    future = [None] * steps if outside is None else outside
    return np.array([_rollout_step(state, view, state.seen, t + 1, x, growth=growth) for t, x in enumerate(future)])


def _branch(state: State, blind: bool) -> np.void:
    view, bands = state.parts["views"][:1].copy()[0], state.parts["bands"][:, int(blind)]
    view["reaches"] = bands["widths"] * bands["typical_error"][..., None]
    return view


def _run_net(state: State, view: np.void) -> None:
    """h = tanh(W [h, inputs, 1]), where each channel gives twice its level, and its latest changes."""
    terms = [channels.linear_terms(*each) for each in zip(view["channels"], view["changes"], strict=True)]
    inputs = np.array(terms)[:, 1 : 1 + spec.FEATURES] * [2, *[1] * spec.NET_LAGS]
    view["hidden"] = np.tanh([*view["hidden"][: state.sizes.hidden], *inputs.flat, 1] @ state.parts["net"])


def _guess(state: State, view: np.void, c: int, seen: int, ahead: int) -> Guess:
    sizes, channel = state.sizes, view["channels"][c]
    linear = channels.linear_terms(channel, view["changes"][c])
    terms = {"net": np.concatenate([linear[: 1 + spec.FEATURES], view["hidden"][: sizes.hidden]])}
    if sizes.lags:
        factors = linear[1 : 1 + spec.CURVED_FACTORS]
        products = np.outer(factors, factors)[np.tril_indices(len(factors))]
        terms |= {"short": linear[:4], "curved": np.array([1, *factors, *products]), "long": linear[: 2 + sizes.lags]}

    scale, idle = np.sqrt(channel["power"]), channels.is_idle(channel)
    values = np.full(spec.EXPERTS, channel["last"] + channels.sequel(channel))
    present = np.array([True, *(name in terms for name in spec.REGRESSIONS), False, False, False])
    for name, u in terms.items():
        change = channels.clamp(view[name][c, : len(u)] @ u, CLIP)
        values[1 + spec.REGRESSIONS.index(name)] += 0 if idle else scale * change

    baselines = {kind: model["mean"] for kind, model in enumerate(view["models"][c]) if model["fitted"]}
    for kind in baselines:
        model = view["models"][c, kind]
        if kind == spec.SEASONAL:
            baselines[kind] += experts.seasonal_baseline(model, state.parts["history"][c], seen, ahead)
        if kind == spec.OUTSIDE:
            regressors = [1, *model["recent"], *view["channels"]["recent"][sizes.outputs :].flat]
            baselines[kind] += view["outside_weights"][c, : len(regressors)] @ regressors
        value = experts.from_model(model, baselines[kind] + model["weights"] @ model["deviations"])
        if model["strays"] < 2 and abs(value) < 1e102:
            values[FIRST_MODEL + kind], present[FIRST_MODEL + kind] = value, True

    band = state.parts["bands"][c, 0, 0]
    regime = spec.IDLE if idle else experts.calm_or_event(values, present, band, scale * channel["typical_error"])
    errors = band["errors"][regime] + (0.2 if regime == spec.EVENT else 0) * band["errors"][spec.CALM]
    errors[FIRST_MODEL : FIRST_MODEL + spec.OUTSIDE] *= 1 + (256 / (1 + seen)) ** 2  # a short history misleads them
    shares = experts.shares(errors, present)
    return Guess(
        values=values,
        present=present,
        regime=regime,
        shares=shares,
        forecast=_blend(channel, values, shares),
        terms=terms,
        baselines=baselines,
    )


def _blend(channel: np.void, values: np.ndarray, shares: np.ndarray) -> float:
    forecast = values[0] + shares @ (values - values[0])
    return max(0, forecast) if channel["nonnegative"] else forecast


def _learn(state: State, c: int, guess: Guess, y: float, net_rate: float) -> None:
    view, band = state.live, state.parts["bands"][c, 0, 0]
    channel = view["channels"][c]
    scale, idle = np.sqrt(channel["power"]), channels.is_idle(channel)
    if scale and not np.isnan(y):
        losses = experts.losses(abs(y - guess.values) / scale)
        band["errors"][guess.regime] = 0.98 * band["errors"][guess.regime] + losses**2
        if not idle:
            experts.calibrate(
                band, band["widths"] * band["typical_error"], abs(y - guess.forecast) / scale, 1, 0.03, 0.01
            )
        channel["typical_error"] = band["typical_error"]
    for kind, baseline in guess.baselines.items():
        experts.advance_model(view["models"][c, kind], baseline, y)

    # The autoregressions follow their own blend through a gap or a doubted sample.
    shares, values = guess.shares[: FIRST_MODEL - 1], guess.values[: FIRST_MODEL - 1]
    drift = shares @ (values - values[0]) / (shares.sum() + 1e-300)
    gap_drift = channels.sequel(channel) + drift
    if not np.isnan(y) and channels.doubts(channel, y):
        y = np.nan
    if y < 0:
        channel["nonnegative"] = False
    if scale and not idle and not np.isnan(y):
        channel["lessons"] += 1
        _fit_regressions(state, c, guess, channels.clamp((y - channel["last"]) / scale, CLIP), net_rate)
        channels.track_sequel(channel, y - channel["last"] - drift)
    channels.advance(channel, view["changes"][c], y, gap_drift, real=True)


def _fit_regressions(state: State, c: int, guess: Guess, target: float, net_rate: float) -> None:
    channel = state.live["channels"][c]
    for name, u in guess.terms.items():
        index, net = spec.REGRESSIONS.index(name), name == "net"
        share = guess.shares[1 + index] if net else 0
        if (net and (channel["missing"] or not net_rate)) or not experts.takes_lesson(channel["lessons"], share):
            continue
        weights, covariance = state.live[name][c, : len(u)], state.parts[f"{name}_covariance"][c, :, : len(u)]
        totals = state.parts["totals"][c, index]
        noise = max(totals["mean_error"], 0.02) ** 2 / net_rate if net else 1
        experts.regress(weights, covariance, totals, u, target - weights @ u, noise)


def _advance_outside(state: State, view: np.void, values: np.ndarray | None, real: bool, bounded: bool) -> None:
    """A gap holds the last value. With `bounded`, so does a value beyond the input's bounds."""
    for e in range(state.sizes.outside):
        c = state.sizes.outputs + e
        channel, x = view["channels"][c], np.nan if values is None else values[e]
        beyond = bounded and channel["low"] < channel["high"] and not channel["low"] <= x <= channel["high"]
        channels.push(channel["recent"], channel["recent"][0] if beyond or np.isnan(x) else x)
        if real and not np.isnan(x) and channels.doubts(channel, x):
            x = np.nan
        channels.advance(channel, view["changes"][c], x, 0, real)


def _rollout_step(
    state: State,
    view: np.void,
    seen: int,
    ahead: int,
    outside: np.ndarray | None,
    truth: np.ndarray | None = None,
    growth: np.ndarray | None = None,
) -> list[float]:
    """Blends the last sample, the one-step blend fed back on itself, and the level models."""
    _run_net(state, view)
    forecasts, blind = [], outside is None and state.sizes.outside > 0
    for c in range(state.sizes.outputs):
        guess = _guess(state, view, c, seen, ahead)
        if ahead == 1:
            forecasts.append(guess.forecast)
        else:
            bands, y = state.parts["bands"][c, int(blind)], np.nan if truth is None else truth[c]
            forecasts.append(_blend_paths(view, c, guess, ahead, bands, y, growth))
        for kind, baseline in guess.baselines.items():
            experts.advance_model(view["models"][c, kind], baseline, np.nan)
        channels.advance(view["channels"][c], view["changes"][c], guess.forecast, 0, real=False)
    _advance_outside(state, view, outside, real=False, bounded=truth is not None)
    return forecasts


def _blend_paths(
    view: np.void, c: int, guess: Guess, ahead: int, bands: np.ndarray, y: float, growth: np.ndarray | None
) -> float:
    channel = view["channels"][c]
    present = guess.present.copy()
    present[1:FIRST_MODEL] = [True, False, False, False]
    values = np.where(present, guess.values, channel["last_sample"])
    values[:2] = channel["last_sample"], guess.forecast

    stretch = np.ones(spec.EXPERTS)
    if growth is not None and ahead > REHEARSED:
        kinds = [spec.PLAIN] * FIRST_MODEL + list(spec.LEVEL_MODELS)
        stretch = growth[c, kinds, ahead - 1] / growth[c, kinds, REHEARSED - 1]
    rehearsed = min(ahead, REHEARSED)
    index = np.searchsorted(spec.BAND_ENDS, rehearsed)
    band = bands[index]
    scale = np.sqrt(channel["power"]) * view["models"][c, spec.PLAIN]["growth"][rehearsed - 1]
    regime = experts.calm_or_event(values, present, band, scale * channel["typical_error"] * band["typical_error"])
    pace, rate = 1 / (spec.BAND_ENDS[index] - spec.BAND_ENDS[index - 1]), spec.STRIDE / 1500
    recent, decay, prior = band["errors"][spec.CALM], 1 - pace * rate, 0
    if regime == spec.EVENT:  # all bands beyond the first share one record of events
        recent, decay, prior = bands[1]["errors"][spec.EVENT], 0.99, 0.02 * pace * recent
    forecast = _blend(channel, values, experts.shares((recent + prior) * stretch, present))

    if scale and not np.isnan(y):
        recent[:] = decay * recent + experts.losses(abs(y - values) / scale)
        if y != channel["last_sample"] or not channels.is_idle(channel):
            error = abs(y - forecast) / (scale * channel["typical_error"])
            experts.calibrate(band, view["reaches"][c, index], error, np.sqrt(pace), 0.1, rate)
    return forecast

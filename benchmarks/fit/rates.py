"""Fits the two tables of rates to measured times, and judges the choices that they lead to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares  # type: ignore[import-untyped]

from jax_gradops._dropin.costs import Work

Rates = Mapping[str, float]

# Nanoseconds, added to both sides of a ratio. Much shorter times are mostly noise.
_NOISE = 5000
# Beyond this many times our kernels' time, it does not matter how slow XLA is.
_DECIDED = 3
# Too long an estimate of XLA's time counts this many times as much as too short a one.
_CAUTION = 1.4
# The log of an error that counts as an outlier, and the weight of a rate as it stands.
_OUTLIER, _PULL = 0.3, 0.3


class Sample(NamedTuple):
    """One thread's share of an equation's work on each route, and the nanoseconds that it took."""

    kernel_work: Work
    work_round_kernels: Work  # XLA's
    xla_work: Work
    ours: float
    xla: float
    starts: float  # of a program, for each run of the equation


class Tables(NamedTuple):
    kernels: Rates
    xla: Rates
    # Starting a program is in the measured times, but a real one does it once for many equations.
    starts: Rates

    def estimate(self, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
        """Our times and XLA's, as `enable()` compares them."""
        kernels, round_kernels, xla, *_ = zip(*samples, strict=True)
        ours = _times(kernels, self.kernels) + _times(round_kernels, self.xla)
        return ours, _times(xla, self.xla)

    def errors(self, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
        """The logs of the estimates over the measured times: ours, and XLA's."""
        measured_ours, measured_xla, starts = np.array([own[3:] for own in samples]).T
        ours, xla = self._replace(xla={**self.xla, "layer_bonus": 0}).estimate(samples)
        ours, xla = ours + starts * self.starts["ours"], xla + starts * self.starts["xla"]
        enough = np.maximum(xla, _DECIDED * (measured_ours + _NOISE))
        return _log_ratio(ours, measured_ours), _log_ratio(xla, np.minimum(measured_xla, enough))

    def regrets(self, samples: Sequence[Sample]) -> np.ndarray:
        """The time of the route that is chosen, over that of the faster one."""
        times = np.array([(own.ours, own.xla) for own in samples]) + _NOISE
        return np.where(np.less_equal(*self.estimate(samples)), *times.T) / times.min(axis=1)


def fit(samples: Sequence[Sample], start: Tables) -> Tables:
    """Minimises relative errors. A kind of work that no sample has keeps its rate."""
    logs = np.log([rate for table in start for rate in table.values()])

    def tables(own: np.ndarray) -> Tables:
        rates = iter(np.exp(own).tolist())
        return Tables(*({kind: next(rates) for kind in table} for table in start))

    def residuals(own: np.ndarray) -> np.ndarray:
        ours, xla = tables(own).errors(samples)
        return np.concatenate([ours, np.where(xla > 0, _CAUTION, 1) * xla, _PULL * (own - logs)])

    return tables(least_squares(residuals, logs, loss="soft_l1", f_scale=_OUTLIER, ftol=1e-5).x)


def _times(works: Sequence[Work], rates: Rates) -> np.ndarray:
    return np.array([sum(rates[kind] * amount for kind, amount in w.items()) for w in works])


def _log_ratio(estimated: np.ndarray, measured: np.ndarray) -> np.ndarray:
    return np.log((estimated + _NOISE) / (measured + _NOISE))

"""The two ways to run a transform on a graph: a call, and a fit that is then applied."""

import pytest


def call_transform(transform, data):
    return transform(data)


def fit_and_apply(transform, data):
    return transform.fit(data)(data)


every_mode = pytest.mark.parametrize("run", [call_transform, fit_and_apply], ids=["call", "fit"])
every_mode_with_slow_fit = pytest.mark.parametrize(
    "run",
    [call_transform, pytest.param(fit_and_apply, marks=pytest.mark.slow)],
    ids=["call", "fit"],
)

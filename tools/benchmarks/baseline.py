"""The script a user would write without streamdet: await recv, msgpack, a jitted dynamax filter.

`python baseline.py PARAMETERS.npz ADDRESS` runs Page's test for an HFHMM against AR on each
stream, and prints one line per alarm. ADDRESS may also be the path of a CSV file.
"""

import asyncio
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import zmq.asyncio
from dynamax.hidden_markov_model import hmm_filter


def compute_log_densities(series: Any, intercepts: Any, coefficients: Any, variances: Any) -> Any:
    """Return shape (samples, states). `series` starts with the lagged samples."""
    if series.ndim == 1:
        series, intercepts, variances = series[:, None], intercepts[:, None], variances[:, None]
    state_count, channel_count = intercepts.shape
    order = coefficients.shape[-1] // channel_count
    columns = [series[order - k : len(series) - k] for k in range(1, order + 1)]
    lags = jnp.concatenate(columns, 1) if order else jnp.zeros((len(series), 0))
    means = lags @ coefficients.reshape(state_count * channel_count, -1).T if order else 0
    residuals = jnp.tile(series[order:], state_count) - intercepts.ravel() - means
    terms = -0.5 * (residuals**2 / variances.ravel() + jnp.log(2 * jnp.pi * variances.ravel()))
    return terms if channel_count == 1 else terms.reshape(-1, state_count, channel_count).sum(2)


def make_step(parameters: Mapping[str, Any]) -> Callable[..., Any]:
    hfhmm = [parameters[name] for name in ("intercepts", "coefficients", "variances")]
    ar = [parameters[name] for name in ("ar_intercept", "ar_coefficients", "ar_variance")]

    @jax.jit
    def step(state: Any, samples: Any) -> Any:
        predicted, lags, cusum = state
        series = jnp.concatenate([lags, samples])
        target = compute_log_densities(series, *hfhmm)
        noise = compute_log_densities(series, *ar)
        posterior = hmm_filter(predicted, parameters["transitions"], target)
        cusum = jnp.maximum(cusum + posterior.marginal_loglik - noise.sum(), 0)
        predicted = posterior.filtered_probs[-1] @ parameters["transitions"]
        return predicted, series[-len(lags) :], cusum

    return step


def make_initial_state(parameters: Mapping[str, Any]) -> Any:
    return parameters["initial"], jnp.zeros(parameters["coefficients"].shape[1]), jnp.zeros(())


async def score_socket(parameters: Mapping[str, Any], address: str) -> None:
    step, states, initial_state = make_step(parameters), {}, make_initial_state(parameters)
    socket = zmq.asyncio.Context().socket(zmq.PULL)
    socket.bind(address)
    while True:
        message = msgpack.unpackb(await socket.recv())
        name, samples = message["stream"], np.asarray(message["samples"], np.float32)
        states[name] = step(states.get(name, initial_state), samples)
        if float(states[name][2]) > 20:
            print(f'{{"stream":"{name}"}}', flush=True)
            del states[name]


def score_csv(parameters: Mapping[str, Any], path: str) -> None:
    import pandas as pd

    step, state = make_step(parameters), make_initial_state(parameters)
    samples = pd.read_csv(path).to_numpy(np.float32).ravel()
    for start in range(0, len(samples), 1000):
        state = step(state, samples[start : start + 1000])
        print(float(state[2]) > 20)


if __name__ == "__main__":
    arrays = {name: jnp.asarray(array) for name, array in np.load(sys.argv[1]).items()}
    if sys.argv[2].endswith(".csv"):
        score_csv(arrays, sys.argv[2])
    else:
        asyncio.run(score_socket(arrays, sys.argv[2]))

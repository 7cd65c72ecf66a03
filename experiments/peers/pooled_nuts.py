"""One chain of NumPyro's NUTS, with its defaults, on the pooled model's own density."""

import time

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

from bkm_jax import BayesianKernelMachine, Pooled, sampler
from bkm_jax.pooled.density import log_density


def sample(
    bags: list[np.ndarray], y: np.ndarray, new: list[np.ndarray], count: int
) -> tuple[np.ndarray, float]:
    """Return (1, draws, new bags) probabilities, and the seconds of warm-up and sampling.

    The chain is given our mode to start from. That, and compiling, are left out of its time.
    """
    model = BayesianKernelMachine(Pooled(), progress_bar=False)
    problem = model.make_problem(bags, y)
    kernel = NUTS(potential_fn=lambda position: -log_density(position, problem)[0])
    chain = MCMC(kernel, num_warmup=count, num_samples=count, progress_bar=False)
    compiling: list[float] = []

    def listen(event: str, duration_secs: float, **_: str | int) -> None:
        compiling.append(duration_secs * ("/jax/core/compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    begin = time.perf_counter()
    chain.run(jax.random.key(0), init_params=problem.mode)
    positions = jax.block_until_ready(chain.get_samples())
    elapsed = time.perf_counter() - begin - sum(compiling)

    def record(position: jax.Array) -> sampler.PooledDraw:
        log_likelihood, centre = log_density(position, problem)[1]
        return sampler.draw(sampler.PooledState(position, centre, log_likelihood), problem)

    draws = jax.tree.map(lambda values: values[None], jax.lax.map(record, positions))
    return model.fit(bags, y, draws=draws).predict_draws(new), elapsed

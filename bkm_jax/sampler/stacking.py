"""Pads several problems to one shape, so that one `vmap` can run over them all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from bkm_jax.model.settings import Ranks
from bkm_jax.model.shapes import tiling
from bkm_jax.model.sparse_rows import SparseRows
from bkm_jax.pooled.problem import PooledProblem
from bkm_jax.sampler.layout import Sizes, evidence_of, make_layout
from bkm_jax.sampler.problem import Problem

Either = TypeVar("Either", Problem, PooledProblem)


def stack(problems: Sequence[Either]) -> Either:
    """Return one problem whose arrays have a first axis over the given ones.

    They may differ in their bags, priors, widths, scalings and supervisions. Padding changes no
    posterior, and each one's draws still go to `fit(..., draws=...)` with its own data.

    Parameters
    ----------
    problems
        From `make_problem`, all of one model.

    Raises
    ------
    ValueError
        If they differ in something that is compiled in, such as the kernel.
    """
    given = jax.device_get(list(problems))
    if {type(one) for one in given} not in ({Problem}, {PooledProblem}):
        raise ValueError("stack takes a list of problems from make_problem, all of one model.")
    padded: Any = _of_paper(given) if isinstance(given[0], Problem) else _of_pooled(given)
    return jax.device_put(jax.tree.map(lambda *arrays: _stacked(arrays), *padded))


def _stacked(arrays: Sequence[Any]) -> np.ndarray:
    """Stack arrays, with zeros at the end of any axis that is short."""
    shape = np.max([np.shape(array) for array in arrays], axis=0).astype(int)
    return np.stack([_widened(array, shape) for array in arrays])


def _widened(array: Any, shape: Sequence[int], value: Any = 0) -> np.ndarray:
    found = np.full(shape, value, np.asarray(array).dtype)
    found[tuple(map(slice, np.shape(array)))] = array
    return found


def _check_alike(problems: Sequence[Any], **properties: Any) -> None:
    for name, of_problem in properties.items():
        if len(values := {of_problem(problem) for problem in problems}) > 1:
            raise ValueError(
                f"These problems differ in their {name.replace('_', ' ')} "
                f"({', '.join(sorted(map(str, values)))}), which one compiled program cannot. "
                "Stack those that agree."
            )


def _of_paper(problems: list[Problem]) -> list[Problem]:
    _check_alike(
        problems,
        kernel=lambda one: one.kernel.function,
        number_of_features=lambda one: len(one.scaling.scale),
        sparseness=lambda one: isinstance(one.features, SparseRows),
        parameter_expansion=lambda one: one.parameter_expansion,
        hamiltonian=lambda one: one.hamiltonian,
    )
    evidence, layouts = (
        [evidence_of(one.layout) for one in problems],
        [one.layout for one in problems],
    )
    while len(sizes := set(map(Sizes.of, layouts))) > 1:
        layouts = [make_layout(own, Sizes(*map(max, *sizes))) for own in evidence]
    num_rows = len(layouts[0].known)
    names = "pool_size", "refill_size", "num_jumps"
    shared = {name: max(getattr(one, name) for one in problems) for name in names}
    # Knots of NaN stand for no ranks.
    ranks = next((one.ranks for one in problems if one.ranks), None)
    unranked = ranks and Ranks(*(np.full_like(part, np.nan) for part in ranks))

    def tiled(array: np.ndarray) -> np.ndarray:
        rows = array.reshape(-1, *array.shape[2:])
        return _widened(rows, (num_rows, *rows.shape[1:])).reshape(
            *tiling(num_rows), *rows.shape[1:]
        )

    return [
        replace(
            problem,
            features=jax.tree.map(tiled, problem.features),
            squared_norms=tiled(problem.squared_norms),
            ranks=problem.ranks or unranked,
            layout=layout,
            **shared,
        )
        for problem, layout in zip(problems, layouts, strict=True)
    ]


def _of_pooled(problems: list[PooledProblem]) -> list[PooledProblem]:
    _check_alike(
        problems,
        outcome=lambda one: (type(one.outcome).__name__, len(one.mode)),
        number_of_covariates=lambda one: one.linear.shape[1] - 2,
        number_of_views=lambda one: one.prior.view_parts.shape[1] // one.prior.num_functions,
    )
    length = min(one.functions.shape[1] for one in problems)
    num_tiles = max(one.is_instance.size for one in problems) // length
    count, last_bag = (
        max(one.prior.num_functions for one in problems),
        max(len(one.sizes) for one in problems) - 1,
    )
    size = count + max(one.prior.size - one.prior.num_functions for one in problems)
    has_known = any(one.label_weights is not None for one in problems)

    def padded(problem: PooledProblem) -> PooledProblem:
        prior, outputs = problem.prior, len(problem.mode)
        # The weights of the functions that are added lie in the middle of a position.
        middle, added = prior.num_hyperparameters + prior.num_functions, count - prior.num_functions
        own = np.arange(prior.size) + added * (np.arange(prior.size) >= middle)
        mode, root = (
            np.zeros((outputs, size), "f4"),
            np.tile(np.eye(size, dtype="f4"), (outputs, 1, 1)),
        )
        mode[:, own], root[:, own[:, None], own] = problem.mode, problem.inverse_mass_root
        parts = prior.view_parts.reshape(prior.num_functions, -1, prior.num_functions)
        parts = _widened(parts, (count, parts.shape[1], count)).reshape(count, -1)
        tile_bags = np.repeat(problem.tile_bags, problem.functions.shape[1] // length)
        if has_known and problem.label_weights is None:
            nothing = np.zeros((0, count), "f4"), np.zeros((0, outputs), "f4")
            problem = replace(problem, labelled_functions=nothing[0], label_weights=nothing[1])
        return replace(
            problem,
            functions=problem.functions.reshape(-1, length, prior.num_functions),
            is_instance=problem.is_instance.reshape(-1, length),
            tile_bags=_widened(tile_bags, (num_tiles,), last_bag),
            prior=prior._replace(view_parts=parts),
            mode=mode,
            inverse_mass_root=root,
            own_first=np.r_[own, np.setdiff1d(np.arange(size), own)].astype(np.int32),
        )

    return list(map(padded, problems))

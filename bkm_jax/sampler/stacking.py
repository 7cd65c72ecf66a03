"""Pads several problems to one shape, so that one `vmap` can run over them all."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from bkm_jax.model.settings import Ranks
from bkm_jax.model.shapes import tiling
from bkm_jax.model.sparse_rows import SparseRows
from bkm_jax.pooled.problem import PooledProblem
from bkm_jax.sampler.layout import LayoutSizes, label_factors_of, make_layout
from bkm_jax.sampler.problem import Problem

AnyProblem = TypeVar("AnyProblem", Problem, PooledProblem)


def stack(problems: Sequence[AnyProblem]) -> AnyProblem:
    """Return one problem whose arrays have a first axis over the given problems.

    They may differ in their bags, priors, widths, scalings and supervisions. Padding changes no
    posterior, and each problem's draws still go to `fit(..., draws=...)` with that problem's data.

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
    if {type(problem) for problem in given} not in ({Problem}, {PooledProblem}):
        raise ValueError("stack takes a list of problems from make_problem, all of one model.")
    padded: Any = _align_paper(given) if isinstance(given[0], Problem) else _align_pooled(given)
    return jax.device_put(jax.tree.map(lambda *arrays: _pad_and_stack(arrays), *padded))


def _pad_and_stack(arrays: Sequence[ArrayLike]) -> np.ndarray:
    """Stack arrays, with zeros at the end of any axis that is short."""
    shape = np.max([np.shape(array) for array in arrays], axis=0).astype(int)
    return np.stack([_pad_to(array, shape) for array in arrays])


def _pad_to(array: ArrayLike, shape: Sequence[int], value: int = 0) -> np.ndarray:
    """Extend every axis at its end, with `value`, to the given shape."""
    padded = np.full(shape, value, np.asarray(array).dtype)
    padded[tuple(map(slice, np.shape(array)))] = array
    return padded


def _check_alike(problems: Sequence[Any], **properties: Callable[[Any], Hashable]) -> None:
    """Refuse problems that differ in any of the named properties."""
    for name, get_property in properties.items():
        if len(values := {get_property(problem) for problem in problems}) > 1:
            raise ValueError(
                f"These problems differ in their {name.replace('_', ' ')} "
                f"({', '.join(sorted(map(str, values)))}), which one compiled program cannot. "
                "Stack those that agree."
            )


def _align_paper(problems: list[Problem]) -> list[Problem]:
    """Give problems of the paper's model the same layout sizes, tiles and static fields."""
    _check_alike(
        problems,
        kernel=lambda problem: problem.kernel.function,
        number_of_features=lambda problem: len(problem.scaling.scale),
        sparseness=lambda problem: isinstance(problem.features, SparseRows),
        parameter_expansion=lambda problem: problem.parameter_expansion,
        hamiltonian=lambda problem: problem.hamiltonian,
    )
    factors = [label_factors_of(problem.layout) for problem in problems]
    layouts = [problem.layout for problem in problems]
    # Lengthening one axis can lengthen another, so this repeats until all agree.
    while len(sizes := set(map(LayoutSizes.of, layouts))) > 1:
        layouts = [make_layout(bags, LayoutSizes(*map(max, *sizes))) for bags in factors]
    num_rows = len(layouts[0].known)
    names = "pool_size", "refill_size", "num_jumps"
    shared = {name: max(getattr(problem, name) for problem in problems) for name in names}
    # Knots of NaN stand for no ranks.
    ranks = next((problem.ranks for problem in problems if problem.ranks), None)
    unranked = Ranks(*(np.full_like(part, np.nan) for part in ranks)) if ranks else None

    def tiled(array: np.ndarray) -> np.ndarray:
        rows = array.reshape(-1, *array.shape[2:])
        return _pad_to(rows, (num_rows, *rows.shape[1:])).reshape(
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


def _align_pooled(problems: list[PooledProblem]) -> list[PooledProblem]:
    """Give pooled problems the same tile length, basis functions and size of position."""
    _check_alike(
        problems,
        outcome=lambda problem: (type(problem.outcome).__name__, len(problem.mode)),
        number_of_covariates=lambda problem: problem.linear.shape[1] - 2,
        number_of_views=lambda problem: (
            problem.prior.view_parts.shape[1] // problem.prior.num_functions
        ),
    )
    tile_length = min(problem.functions.shape[1] for problem in problems)
    num_tiles = max(problem.is_instance.size for problem in problems) // tile_length
    num_functions = max(problem.prior.num_functions for problem in problems)
    last_bag = max(len(problem.sizes) for problem in problems) - 1
    size = num_functions + max(
        problem.prior.size - problem.prior.num_functions for problem in problems
    )
    has_known = any(problem.label_weights is not None for problem in problems)

    def pad_problem(problem: PooledProblem) -> PooledProblem:
        prior, outputs = problem.prior, len(problem.mode)
        # The weights of the functions that are added lie in the middle of a position.
        middle = prior.num_hyperparameters + prior.num_functions
        added = num_functions - prior.num_functions
        # Where each entry of the original position goes in the padded one.
        places = np.arange(prior.size) + added * (np.arange(prior.size) >= middle)
        mode = np.zeros((outputs, size), "f4")
        mode[:, places] = problem.mode
        root = np.tile(np.eye(size, dtype="f4"), (outputs, 1, 1))
        root[:, places[:, None], places] = problem.inverse_mass_root
        parts = prior.view_parts.reshape(prior.num_functions, -1, prior.num_functions)
        parts = _pad_to(parts, (num_functions, parts.shape[1], num_functions)).reshape(
            num_functions, -1
        )
        tile_bags = np.repeat(problem.tile_bags, problem.functions.shape[1] // tile_length)
        if has_known and problem.label_weights is None:
            empty = np.zeros((0, num_functions), "f4"), np.zeros((0, outputs), "f4")
            problem = replace(problem, labelled_functions=empty[0], label_weights=empty[1])
        return replace(
            problem,
            functions=problem.functions.reshape(-1, tile_length, prior.num_functions),
            is_instance=problem.is_instance.reshape(-1, tile_length),
            tile_bags=_pad_to(tile_bags, (num_tiles,), last_bag),
            prior=prior._replace(view_parts=parts),
            mode=mode,
            inverse_mass_root=root,
            unpadded_order=np.r_[places, np.setdiff1d(np.arange(size), places)].astype(np.int32),
        )

    return list(map(pad_problem, problems))

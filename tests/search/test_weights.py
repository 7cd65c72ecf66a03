"""The rules that weigh candidates, on scores made for the purpose."""

import numpy as np
from bkm_jax.search.weights import Scores
from scipy.special import expit
from sklearn.metrics import log_loss

from bkm_jax import Constraints
from bkm_jax.search.candidates import Candidate, Trial


def scores_of(widths, most):
    candidates = [Candidate(True, width, Constraints(), 1, 1) for width in widths]
    return Scores([Trial(one, 0, np.empty(0), np.empty(0), 0) for one in candidates], most)


def test_the_leader_is_joined_by_the_candidate_that_helps_its_log_loss_most():
    rng, y = np.random.default_rng(0), np.arange(100) % 2 == 1
    for _ in range(5):
        log_odds = rng.normal(2 * y - 1, 2, (12, 100))
        chances = expit(log_odds)
        best = 1 + np.argmin([log_loss(y, (chances[0] + other) / 2) for other in chances[1:]])
        stated = np.r_[49, np.full(11, 50.0)]
        lead, weights = scores_of([1] * 12, 2).for_bags(log_odds, stated, y, np.ones(100))
        assert lead == 0 and weights[[0, best]].tolist() == [0.5, 0.5]


def test_of_candidates_that_tie_on_bags_the_wider_counts_for_more_on_instances():
    narrow, middling, wide, wider = scores_of([0.15, 0.5, 2, 8], 8).for_instances(np.ones(4), 2)
    assert 0 < narrow < middling < wide == wider

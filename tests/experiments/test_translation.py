import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from experiments.peers.translation import TranslationModel, _expectation_maximization


def scenes(seed):
    """Bags of clutter; the positive ones also hold five points from a cluster of their own."""
    rng = np.random.default_rng(seed)
    y = np.arange(40) % 2
    truth = [(np.arange(rng.integers(10, 30)) < 5) & (label == 1) for label in y]
    return [rng.normal(size=(len(t), 4)) + 5 * t[:, None] for t in truth], y, truth


def test_it_finds_the_object_from_image_labels():
    model = TranslationModel(vocabulary_size=20).fit(*scenes(0)[:2])
    bags, y, truth = scenes(1)
    assert roc_auc_score(y, model.decision_function(bags)) == 1
    found = np.concatenate(model.predict_instance_proba(bags))
    assert roc_auc_score(np.concatenate(truth), found) > 0.99
    scores = model.decision_function([np.empty((0, 4)), *bags])
    assert scores[0] < scores[1:].min()


def test_em_recovers_the_tables_behind_the_counts():
    table = np.array([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]])
    found = _expectation_maximization(1e6 * table[0], 1e6 * table.mean(axis=0))
    np.testing.assert_allclose(found, table, atol=1e-3)


def test_one_class_is_refused():
    with pytest.raises(ValueError, match="both classes"):
        TranslationModel().fit([np.eye(2)] * 2, [1, 1])

"""The classes that a stored posterior is made of, by the names of their records."""

from bkm_jax.data.covariates import Covariate
from bkm_jax.data.encoding import Encoding
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.settings import Ranks, Scaling, Settings
from bkm_jax.model.supervision import Constraints, GroupStatistics, NoisyThreshold, Pooled
from bkm_jax.outcomes.classes import Classes
from bkm_jax.outcomes.grades import Grades
from bkm_jax.outcomes.labels import Labels
from bkm_jax.outcomes.numbers import Numbers
from bkm_jax.outcomes.survival import Survival
from bkm_jax.pooled.bag_terms import BagKernel, BagTerms, Shift
from bkm_jax.pooled.basis import Basis
from bkm_jax.pooled.classifier import PooledClassifier
from bkm_jax.pooled.graded import PooledGrades
from bkm_jax.pooled.hazards import PooledSurvival
from bkm_jax.pooled.link import Link
from bkm_jax.pooled.neighbours import Neighbours
from bkm_jax.pooled.parameters import Coefficients, PooledPrior
from bkm_jax.pooled.posterior import PooledDraws
from bkm_jax.pooled.regressor import PooledRegressor
from bkm_jax.pooled.scores import SizeScale
from bkm_jax.pooled.start import PooledModes
from bkm_jax.pooled.views import KernelSum, View
from bkm_jax.posterior.draws import Draws
from bkm_jax.posterior.export import BagDraws
from bkm_jax.posterior.novelty import Novelty
from bkm_jax.posterior.paper import Moving, PaperPosterior
from bkm_jax.posterior.pooling import Pooling
from bkm_jax.posterior.several import OneVersusRest, Several
from bkm_jax.storage.average import AverageOfClassifiers, Component
from bkm_jax.storage.average_of_values import AverageOfValues, Measurement
from bkm_jax.storage.mixed_classes import MixedClasses

_SHARED = BagDraws, Covariate, Encoding, Kernel, Novelty, Ranks, Scaling, Several
_PAPER = (
    *(Constraints, Draws, GroupStatistics, NoisyThreshold, OneVersusRest, PaperPosterior),
    *(Moving, Pooling, Prior, Settings),
)
_POOLED = (
    *(BagKernel, BagTerms, Basis, Classes, Coefficients, KernelSum, Labels, Link, Numbers, Pooled),
    *(PooledClassifier, PooledDraws, PooledModes, PooledPrior, PooledRegressor, Shift, SizeScale),
    *(Grades, Neighbours, PooledGrades, PooledSurvival, Survival, View),
)
_OLD_FORMATS = AverageOfClassifiers, AverageOfValues, Component, Measurement, MixedClasses

POSTERIOR_TYPES: dict[str, type] = {
    kind.__name__: kind for kind in (*_SHARED, *_PAPER, *_POOLED, *_OLD_FORMATS)
}

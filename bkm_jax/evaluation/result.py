"""What an evaluation found."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bkm_jax.evaluation.scores import MODEL, comparisons
from bkm_jax.evaluation.tasks import Task
from bkm_jax.io.atomic import atomic_write
from bkm_jax.model.types import FilePath


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`. It prints as a summary, and a notebook shows its report.

    Attributes
    ----------
    scores : DataFrame
        A row for each method and metric, the model's first: the `score` and its 90% interval,
        `low` and `high`. A baseline also has the model's `difference` from it, with an interval.
    predictions : DataFrame
        The model's prediction for each held-out bag, with the bag's id, its group, the `repeat`
        and the `fold`, the truth, and its `novelty`.
    by_site : DataFrame or None
        The same scores when whole sites are held out, if the bags have sites.
    method : str
        How the bags were held out.
    data : dict
        What was read, in words.
    chains : list of str
        For each fit, whether its chains agree.
    """

    scores: pd.DataFrame
    predictions: pd.DataFrame
    by_site: pd.DataFrame | None
    method: str
    data: dict[str, str]
    chains: list[str]
    _task: Task

    @property
    def findings(self) -> list[str]:
        """The comparisons with baselines and across sites, and the chains' verdict, in words."""
        sentences = comparisons(self.scores)
        if self.by_site is not None:
            metric = self.scores.index[0][1]
            usual = self.scores["score"][MODEL, metric]
            across = self.by_site["score"][MODEL, metric]
            sentences.append(
                f"With whole sites held out, the {metric} {'falls' if across < usual else 'rises'} "
                f"by {abs(usual - across):.3f}, from {usual:.3f} to {across:.3f}."
            )
        if verdicts := [text for text in self.chains if text.startswith(("agree", "disagree"))]:
            agreeing = sum(text.startswith("agree") for text in verdicts)
            sentences.append(f"The chains agree in {agreeing} of {len(verdicts)} fits.")
        return sentences

    def save_report(self, path: FilePath) -> None:
        """Write one HTML page that needs no other file."""
        page = self._page()
        with atomic_write(Path(path), "wb") as file:
            file.write(page.encode(errors="replace"))

    def __repr__(self) -> str:
        table = self.scores.to_string(float_format="{:.3f}".format, na_rep="")
        return "\n".join([self.method, table, *self.findings])

    def _repr_html_(self) -> str:
        return self._page(is_whole=False)

    def _page(self, is_whole: bool = True) -> str:
        from bkm_jax.evaluation.report import render

        return render(self, is_whole)

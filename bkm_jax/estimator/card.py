"""The short card that a notebook shows for a fitted model."""

import warnings
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from bkm_jax.estimator.base import BagModel

_CARD = """
<div style="display: inline-block; border: 1px solid #8888; border-radius: 6px; padding: 6px 12px">
<b>{{ name }}</b>
<table>
{% for key, value in lines.items() %}
<tr><th style="text-align: left; padding-right: 1em">{{ key }}</th>
<td style="text-align: left">{{ value }}</td></tr>
{% endfor %}
</table>
{% if chains %}
<svg viewBox="0 0 400 50" width="400" height="50" role="img" fill="none">
<title>The log-likelihood of each chain, draw by draw</title>
{% for points in chains %}
<polyline points="{{ points }}" stroke="hsl({{ 67 * loop.index }} 60% 50%)" stroke-width="0.7"/>
{% endfor %}
</svg>
{% endif %}
</div>
"""
# Chains in the trace. More lines would hide one another.
_MAX_CHAINS = 4
# Draws of each chain in the trace. Longer chains are thinned, which keeps a notebook small.
_MAX_DRAWS = 128


def card(model: "BagModel") -> str:
    """Return HTML with the data, the left-out scores, whether the chains agree, and a trace."""
    from jinja2 import Template

    first = model._class_estimators()[0]
    with warnings.catch_warnings(action="ignore"):
        heading = first.summary().attrs | model.summary().attrs
    leading = "data", "left-out", "chains", "model", "odds ratio", "hazard ratio", "effect"
    lines = {key: value for key, value in heading.items() if key.startswith(leading)}
    trace = first.posterior_.get("log_likelihood")
    chains = []
    if first._posterior.is_sampled and trace is not None:
        stride = -(-trace.shape[1] // _MAX_DRAWS)
        trace = trace[:_MAX_CHAINS, ::stride]
        # The template's picture is 400 by 50, and its y axis points down.
        x = np.linspace(0, 400, trace.shape[1])
        for y in 50 * (trace.max() - trace) / (np.ptp(trace) + 1e-9):
            chains.append(" ".join(map("{:.0f},{:.1f}".format, x, y)))
    template = Template(_CARD, autoescape=True, trim_blocks=True)
    return template.render(name=type(model).__name__, lines=lines, chains=chains)

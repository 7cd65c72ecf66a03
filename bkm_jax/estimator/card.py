"""The short card that a notebook shows for a fitted model."""

import warnings
from typing import Any

import numpy as np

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
# The trace shows so many chains, and about so many draws of each.
_CHAINS, _DRAWS = 4, 128


def card(model: Any) -> str:
    """Return HTML with the data, the left-out scores, whether the chains agree, and a trace."""
    from jinja2 import Template

    first = model._members()[0]
    with warnings.catch_warnings(action="ignore"):
        heading = first.summary().attrs | model.summary().attrs
    leading = "data", "left-out", "chains", "model", "odds ratio", "hazard ratio", "effect"
    lines = {key: value for key, value in heading.items() if key.startswith(leading)}
    trace, chains = first.posterior_.get("log_likelihood"), []
    if first._posterior.is_sampled and trace is not None:
        trace = trace[:_CHAINS, :: -(-trace.shape[1] // _DRAWS)]
        across = np.linspace(0, 400, trace.shape[1])
        for down in 50 * (trace.max() - trace) / (np.ptp(trace) + 1e-9):
            chains.append(" ".join(map("{:.0f},{:.1f}".format, across, down)))
    template = Template(_CARD, autoescape=True, trim_blocks=True)
    return template.render(name=type(model).__name__, lines=lines, chains=chains)

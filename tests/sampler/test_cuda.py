"""The sweep compiles for a GPU, into few enough operations."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from experiments.benchmarks.launches import count

PLUGIN = Path(sys.prefix, "cuda")
PROGRAM = """
%inner (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  ROOT %sum = f32[] fusion(%p), kind=kLoop, calls=%fused
}

%fused (p: f32[]) -> f32[] {
  ROOT %twice = f32[] add(%p, %p)
}

%test (p: f32[]) -> pred[] {
  ROOT %less = pred[] fusion(%p), kind=kLoop, calls=%fused
}

ENTRY %main (p: f32[]) -> f32[] {
  %a = (f32[], s32[]) while(%p), condition=%test, body=%inner, config={"known_trip_count":{"n":"5"}}
  %b = f32[] while(%a), condition=%test, body=%inner
  ROOT %c = f32[] copy(%b)
}
"""


def test_launches_are_counted_through_loops():
    assert count(PROGRAM) == {"fusion": 7, "copy": 1, "waits": 1}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not PLUGIN.exists(), reason="needs XLA's CUDA compiler: make .venv/cuda")
def test_a_sweep_at_the_papers_size_on_an_h100():
    output = subprocess.check_output(
        [sys.executable, "-m", "experiments.benchmarks.launches"],
        cwd=Path(__file__).parents[2],
        env=os.environ
        | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(PLUGIN), "JAX_COMPILATION_CACHE_DIR": ""},
    )
    found = json.loads(output)
    assert 100 < found["hamiltonian=False"]["launches"] <= 700
    assert 100 < found["default"]["launches"] <= 2600
    assert 100 < found["pooled"]["launches"] <= 4000 and not found["pooled"]["waits"]
    assert all(one["waits"] <= 4 for one in found.values())

"""Wrote `files/` and `pages/`, with the code of release 2 (commit 29ca224).

Never run it with later code. Its argument is a checkout of that commit.
"""

import json
import re
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from bkm_jax import BayesianKernelMachine, BayesianKernelRegressor
from bkm_jax.cli.demo import compose_scenes
from bkm_jax.vision import CRF, DinoV2, ObjectRecognizer, default_model
from tests.release_2.cases import (
    CHECKPOINTS,
    FILES,
    MODELS,
    SHORT,
    make_data,
    outputs_of,
    settings_of,
)

OUTPUTS, SETTINGS = {}, {}


def new_model(kind, settings):
    estimator = BayesianKernelRegressor if kind == "number" else BayesianKernelMachine
    return estimator(**SHORT | settings)


def record(name, model, new):
    OUTPUTS.update({f"{name}.{key}": value for key, value in outputs_of(model, new).items()})
    SETTINGS[name] = settings_of(model)


def freeze_models():
    for name, (kind, settings) in MODELS.items():
        bags, labels, new = make_data(kind)
        model = new_model(kind, settings).fit(bags, **labels)
        model.save(FILES / f"{name}.bkm")
        record(name, model, new)


def freeze_checkpoints():
    update = tqdm.update
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, (kind, settings, sweeps) in CHECKPOINTS.items():

        def interrupt(bar, count, sweeps=sweeps):
            update(bar, count)
            if bar.total and bar.n >= 2 * sweeps:
                signal.raise_signal(signal.SIGINT)

        tqdm.update = interrupt
        bags, labels, new = make_data(kind)
        model = new_model(kind, settings | {"num_samples": 48})
        with suppress(KeyboardInterrupt):
            model.fit(bags, **labels, checkpoint=FILES / name)
        tqdm.update = update
        held = getattr(model, "estimators_", [model])[0]
        if hasattr(held, "posterior_"):
            OUTPUTS[f"{name}.held"] = held.posterior_["delta2"]
            record(f"{name}.interrupted", model, new)
        record(name, model.fit(bags, **labels), new)
    for lock in FILES.rglob(".lock"):
        lock.unlink()


def freeze_recognizers():
    scenes, labels, _ = compose_scenes(14, range(60), 0)
    OUTPUTS["scenes"] = np.array(scenes[12:])
    for name, features in ("sift", "combo"), ("dinov2", DinoV2(num_patches=48, num_components=8)):
        model = default_model(features, inference="laplace", num_chains=1, num_samples=8)
        crf = CRF(num_segments=40)
        recognizer = ObjectRecognizer(features, model=model, crf=crf, working_pixels=120 * 90)
        recognizer.fit(scenes[:12], labels[:12]).save(FILES / f"{name}.bkm")
        OUTPUTS[f"{name}.proba"] = recognizer.predict_proba(scenes[12:])
        OUTPUTS[f"{name}.regions"] = recognizer.predict_regions(scenes[12:13])[0][1]
        OUTPUTS[f"{name}.map"] = recognizer.localize(scenes[12])[::5, ::5]


def copy_examples(checkout):
    for path in checkout / "README.md", *checkout.glob("docs/*.md"):
        if blocks := re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S):
            page = FILES.with_name("pages") / f"{path.stem}.txt"
            page.write_text("# ---\n".join(blocks), "utf-8")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    copy_examples(Path(sys.argv[1]))
    freeze_models()
    freeze_checkpoints()
    freeze_recognizers()
    (FILES / "settings.json").write_text(json.dumps(SETTINGS, indent=1) + "\n")
    np.savez_compressed(FILES / "outputs.npz", **OUTPUTS)

"""The PCR paper's half of the runner. test_papers_dpr.py runs its experiments at toy size."""

import numpy as np
import pytest

from benchmarks.datasets import SOURCES, TOY, load
from benchmarks.papers.pcr_paper import training
from benchmarks.papers.pcr_paper.experiments import VARIANTS
from benchmarks.papers.plan import Setup
from dpr.pcr import galaxy_dataset


def test_corrections_share_one_backbone(tmp_path, monkeypatch, set_threads):
    set_threads(1)
    fit, fitted = training.fit, []

    def watched(forecaster, *arguments):
        fitted.append(forecaster)
        return fit(forecaster, *arguments)

    monkeypatch.setattr(training, "fit", watched)
    setup = Setup(tmp_path, tmp_path)
    runs = [VARIANTS["DLinear"][label].but(epochs=1).on(TOY) for label in ("Global", "Frozen")]
    corrected, frozen = (training.train(run, setup) for run in runs)
    assert len(fitted) == 1
    assert frozen["test_mse"] == pytest.approx(fitted[0].metrics["test"]["mse"])
    assert corrected["validation_mse"] < frozen["validation_mse"]


def test_each_seed_is_a_realisation_of_galaxy(tmp_path, monkeypatch):
    monkeypatch.setitem(SOURCES, "Galaxy0.66", SOURCES["Galaxy0.66"]._replace(rows=90, channels=5))
    assert np.array_equal(load("Galaxy0.66", tmp_path, seed=2), galaxy_dataset.generate(0.66, 5, 90, seed=2))

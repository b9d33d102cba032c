import runpy

import numpy as np
import pytest
from scipy.special import logit

from es_acg.annotation import calibration
from es_acg.annotation.calibration import LogisticCalibrator
from es_acg.annotation.methods import weighted_walk


@pytest.mark.parametrize("feature_count", [6, 10])
def test_prior_calibrator_keeps_weights_that_saved_models_depend_on(feature_count):
    probabilities = LogisticCalibrator.create_prior(feature_count).predict_probabilities(np.eye(feature_count))
    expected_weights = [3, 0.4, 0, 2, 0, 0, 0, 0.2, 0, 0][:feature_count]
    np.testing.assert_allclose(logit(probabilities) + 1.2, expected_weights, atol=1e-12)


def test_prior_lookup_with_misspelled_feature_name_raises(monkeypatch):
    monkeypatch.setattr(weighted_walk, "FEATURE_NAMES", ("rigde_visits", *weighted_walk.FEATURE_NAMES[1:]))
    with pytest.raises(KeyError, match="rigde_visits"):
        runpy.run_path(calibration.__file__)

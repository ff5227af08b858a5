"""Log expected improvement against its closed form."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from divnas_tune.core.acquisition.functions import compute_log_expected_improvement


@given(mean=st.floats(-5, 5), std=st.floats(0.3, 3))
def test_log_expected_improvement_matches_the_closed_form(mean, std):
    expected_improvement = std * norm.pdf(mean / std) + mean * norm.cdf(mean / std)
    log_improvement = compute_log_expected_improvement(np.array(mean), np.array(std**2), 0)
    assert log_improvement == pytest.approx(math.log(expected_improvement), abs=1e-6)

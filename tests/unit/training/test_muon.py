"""The Newton-Schulz orthogonalization in Muon."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune.training.muon import orthogonalize


@given(row_count=st.integers(2, 12), seed=st.integers(0, 99), is_tall=st.booleans())
def test_orthogonalize_keeps_the_singular_vectors_and_brings_the_singular_values_near_1(
    row_count, seed, is_tall
):
    generator = torch.Generator().manual_seed(seed)
    matrix = torch.randn(row_count, 4 * row_count + 8, generator=generator, dtype=torch.double)
    if is_tall:
        matrix = matrix.T
    svd = torch.linalg.svd(matrix, full_matrices=False)
    projection = svd.U.T @ orthogonalize(1e3 * matrix[None])[0] @ svd.Vh.T
    singular_values = projection.diag()
    torch.testing.assert_close(projection, singular_values.diag())
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.25

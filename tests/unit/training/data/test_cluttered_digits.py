"""The generated "cluttered-digits" dataset."""

from divnas_tune.training import load_dataset


def test_the_dataset_keeps_the_fingerprint_that_stored_searches_record():
    data = load_dataset("cluttered-digits")
    assert data.image_size == (12, 12)
    assert len(data.train) == 6900
    assert data.fingerprint == "4923ddc47f169fff"

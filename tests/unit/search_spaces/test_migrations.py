"""Pickles that hold other class or attribute names than the current ones."""

import pickle

import pytest

from search_spaces import PNASNET5, PNASSpace, template


def test_a_pnas_space_pickled_without_operations_gets_the_default_operations():
    space = PNASSpace()
    del space.operations
    restored_space = pickle.loads(pickle.dumps(space))
    assert repr(restored_space) == repr(PNASSpace())
    assert len(restored_space.roots()) == 136


def test_a_stored_class_name_resolves_to_the_renamed_class():
    assert pickle.loads(b"csearch_spaces.template\nTemplate\n.") is template.ConfigTemplate


def test_an_unlisted_class_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="Missing"):
        pickle.loads(b"csearch_spaces.template\nMissing\n.")


def test_a_stored_slot_name_restores_the_cell_string():
    stored_bytes = pickle.dumps(PNASNET5, protocol=2).replace(b"\x07\0\0\0_string", b"\x05\0\0\0_text")
    assert b"_text" in stored_bytes
    assert pickle.loads(stored_bytes) == PNASNET5


def test_a_stored_size_function_is_the_prior_size():
    space = PNASSpace()
    space.favoured_params = hash
    assert pickle.loads(pickle.dumps(space)).get_prior_size(PNASNET5) == hash(PNASNET5)

"""Plain data crosses unchanged, and nothing else can be made from what a student's process sends."""

import json
import pickle
from collections import Counter, deque
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from coursekit import training
from coursekit.classroom.remote_calls import Channel, Remote
from coursekit.classroom.serialisation import Packer

KEYS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | st.fractions()
VALUES = st.recursive(
    KEYS | st.sets(KEYS) | st.frozensets(KEYS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)
TAGS = [
    "again",
    "list",
    "dict",
    "array",
    "tensor",
    "record",
    "member",
    "copy",
    "reference",
    "objects",
    "view",
    "builtins",
    "eval",
    "O",
    "__main__",
]
JUNK = st.recursive(st.sampled_from([*TAGS, 0, 1, True, None]), lambda inner: st.lists(inner, max_size=6), max_leaves=9)


def judge():
    return Packer(Channel(None))


def returned(value):
    return judge().unpack(json.loads(json.dumps(Packer(Channel(None, {})).pack(value))))


@given(VALUES)
def test_plain_data_arrives_as_it_left(value):
    found = returned(value)
    assert (found, type(found)) == (value, type(value))


@given(arrays.arrays(arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays_arrive_as_they_left(array):
    np.testing.assert_array_equal(returned(array.T), array.T, strict=True)


@pytest.mark.parametrize(
    "tensor", [torch.tensor(1.5), torch.ones(0, 3), torch.arange(6).view(2, 3).T, torch.ones(3, dtype=torch.bfloat16)]
)
def test_tensors_arrive_as_they_left(tensor):
    torch.testing.assert_close(returned(tensor), tensor, rtol=0, atol=0)


@pytest.mark.parametrize("value", [training.Layout(tp=2), Counter("aab"), deque([1]), range(3), Fraction(1, 3), 1j])
def test_other_data_keeps_its_type(value):
    assert (returned(value), type(returned(value))) == (value, type(value))


def test_a_list_that_holds_itself_arrives():
    (loop := []).append(loop)
    found = returned(loop)
    assert found[0] is found


def test_the_judge_loads_no_pickle():
    copied = judge().pack(torch.device("cpu"))
    assert Packer(Channel(None, {})).unpack(copied) == torch.device("cpu")
    with pytest.raises(ValueError, match="not plain data"):
        judge().unpack(copied)


def test_a_students_object_gives_numpy_no_address_and_cannot_be_copied():
    remote = returned(type("Pointer", (), {"__array_interface__": {"data": (8, True), "shape": (9,)}})())
    assert isinstance(remote, Remote) and np.asarray(remote).dtype == object
    with pytest.raises(TypeError, match="cannot be copied"):
        pickle.dumps(remote)


@given(JUNK)
def test_junk_makes_no_class_and_no_function(packed):
    found = None
    with suppress(Exception):
        found = judge().unpack(packed)
    assert not callable(found)

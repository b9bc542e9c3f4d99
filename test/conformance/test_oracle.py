"""The suite is worth no more than its oracle, and than its eye for a wrong byte."""

import random
from types import SimpleNamespace

import pytest
import torch

from . import oracle
from .layouts import LAYOUTS, Placed
from .member import Backend
from .sampling import draw_case
from .trial import Trial


@pytest.mark.parametrize(
    ("op", "dtype", "values", "expected"),
    [
        ("sum", torch.float32, [2**24, 1, 1], 2**24),
        ("sum", torch.float16, [2048, 1, 1], 2050),
        ("sum", torch.int8, [127, 1], -128),
        ("sum", torch.bool, [True, True], True),
        ("avg", torch.complex64, [1j, 3], 1.5 + 0.5j),
        ("product", torch.bool, [True, False], False),
        ("max", torch.uint64, [2**63, 1], 2**63),
        ("bxor", torch.int32, [6, 3], 5),
    ],
)
def test_reductions(op, dtype, values, expected):
    result = oracle.reduce(op, [torch.tensor(value, dtype=dtype) for value in values])
    assert (result.dtype, result.item()) == (dtype, expected)


def test_every_layout_holds_the_value_and_no_two_are_alike():
    value = oracle.draw(0, (2, 3, 4, 5), torch.complex64)
    tensors = [Placed(value, layout).tensor for layout in LAYOUTS]
    assert all(torch.equal(tensor, value) for tensor in tensors)
    forms = {(x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()) for x in tensors}
    assert len(forms) == len(LAYOUTS)
    assert any(x.is_contiguous(memory_format=torch.channels_last) for x in tensors)


def write_nothing(t):
    t.output(t.value(0))


def write_an_input(t):
    t.input(t.value(0))[1] += 1


def write_between_the_elements(t):
    t.input(t.value(0)).as_strided((1,), (1,), 1).zero_()


def return_another_value(t):
    t.returned(t.value(1), t.value(0))


@pytest.mark.parametrize(
    "call", [write_nothing, write_an_input, write_between_the_elements, return_another_value]
)
def test_a_trial_catches(call):
    backend = Backend("gloo")
    member = SimpleNamespace(backend=backend, rank=0, size=1, ranks=[0], device="cpu")
    case = draw_case(
        random.Random(0), backend, 1, call, [torch.int32], shape=(3,), layouts=("strided",)
    )
    trial = Trial(member, case)
    with pytest.raises(AssertionError, match=r"should be|damage"):
        trial.finish()

"""Each test shows plain torch lacking what a module of `_torch_compat` makes up for.

When one fails on the newest torch, that module can go, or can be kept for older versions only.
"""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.deadline(300)


@pytest.fixture(scope="module")
def plain_torch():
    probes = Path(__file__).with_name("probes.py")
    return json.loads(
        subprocess.check_output([sys.executable, probes], timeout=280).splitlines()[-1]
    )


def test_dynamo_is_needed_to_spare_its_import(plain_torch):
    assert plain_torch["compiler_calls_import_dynamo"]


def test_export_is_needed_to_keep_ops_in_order():
    assert [name for name in torch.library.__all__ if "effect" in name.lower()] == []


def test_export_is_needed_to_walk_containers():
    assert importlib.util.find_spec("torch.utils.pytree") is None


def test_export_is_needed_to_compile_packages():
    assert [name for name in dir(torch.export) + dir(torch.compiler) if "aoti" in name] == []


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="the module does nothing from 2.16 on")
def test_inductor_is_needed_to_keep_effects_in_order(plain_torch):
    assert plain_torch["inductor_files_effects_under_buffers"]


def test_regions_is_needed_to_refuse_calls_in_a_cond(plain_torch):
    assert plain_torch["an_effect_in_cond_fails"]


def test_dtensor_is_needed_to_export_one(plain_torch):
    assert plain_torch["a_dtensor_model_does_not_export"]


def test_c10d_is_needed_for_a_group_that_torch_did_not_make(plain_torch):
    assert plain_torch["a_foreign_group_has_no_ranks"]


def test_torchscript_is_needed_for_a_trace_with_no_peers(plain_torch):
    assert plain_torch["a_trace_runs_its_function_again"]

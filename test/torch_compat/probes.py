"""Prints, as JSON, what torch does in a process that has not imported our package."""

import json
import sys

import torch
import torch.distributed as c10d


def fails(attempt, *words):
    try:
        attempt()
    except Exception as error:
        return any(word in repr(error) for word in words)
    return False


def compiler_calls_import_dynamo():
    torch.compiler.assume_constant_result(lambda: 0)
    return "torch._dynamo" in sys.modules


def a_trace_runs_its_function_again():
    from torch.jit._trace import trace

    runs = []
    trace(lambda x: runs.append(torch.jit.is_tracing()) or x + 1, torch.ones(1))
    return False in runs


def ordered_op():
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

    @torch.library.custom_op("probes::ordered", mutates_args=())
    def ordered(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    ordered.register_fake(torch.empty_like)
    _register_effectful_op(torch.ops.probes.ordered.default, _EffectType.ORDERED)
    return torch.ops.probes.ordered.default


def an_effect_in_cond_fails():
    ordered = ordered_op()
    branching = torch.compile(
        lambda x: torch.cond(x.sum() > 0, lambda y: ordered(y), torch.sin, (x,)),
        fullgraph=True,
    )
    return fails(lambda: branching(torch.ones(1)), "InductorError")


def inductor_files_effects_under_buffers():
    """The scheduler looks these dependencies up by the names of operations."""
    from torch._inductor import config
    from torch._inductor.virtualized import V

    keys = []

    def note_keys_and_stop(_nodes):
        for dependencies in V.graph.additional_buffer_deps, V.graph.additional_star_deps:
            keys.extend(name for name, after in dependencies.items() if after)
        raise RuntimeError("no code is needed")

    ordered = torch.ops.probes.ordered.default
    with config.patch(_pre_fusion_custom_pass=note_keys_and_stop, force_disable_caches=True):
        twice = torch.compile(lambda x, y: (ordered(x), ordered(y)), fullgraph=True)
        assert fails(lambda: twice(torch.ones(1), torch.ones(2)), "no code is needed")
    return bool(keys) and all(name.startswith("buf") for name in keys)


def a_dtensor_model_does_not_export():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    c10d.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    model = parallel.parallelize_module(
        torch.nn.Linear(4, 4), init_device_mesh("cpu", (2,)), parallel.ColwiseParallel()
    )
    return fails(lambda: torch.export.export(model, (torch.ones(1, 4),)), "DTensorSpec")


def a_foreign_group_has_no_ranks():
    return fails(lambda: c10d.get_global_rank(c10d.ProcessGroup(0, 1), 0), "not registered")


PROBES = [
    compiler_calls_import_dynamo,
    a_trace_runs_its_function_again,
    an_effect_in_cond_fails,
    inductor_files_effects_under_buffers,
    a_dtensor_model_does_not_export,
    a_foreign_group_has_no_ranks,
]
print(json.dumps({probe.__name__: probe() for probe in PROBES}))

"""The rules of docs/threads.md that no compiler checks."""

import re

import pytest
from doc_examples import ROOT

# For each: what shows it in the source, and the only files that may have that.
RULES = {
    # As the library loads.
    "setting a variable": (r"\b(set|put|unset|clear)env\(", {"csrc/backend/plugins.cpp"}),
    "a lock that is not checked": (
        r"std::(timed_|shared_|recursive_)?mutex|condition_variable",
        {"csrc/base/mutex.h"},
    ),
    "starting a thread": (
        r"std::j?thread\b(?!::)|std::async|pthread_create",
        # The second starts one only to see that it can, since UCX would end the process.
        {"csrc/base/background.cpp", "csrc/transport/network/ucx/worker.cpp"},
    ),
    "the wall clock": (
        r"system_clock::now|gettimeofday|CLOCK_REALTIME",
        {"csrc/group/group.h", "csrc/group/trace_file.cpp"},
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_it_stays_in_its_place(rule):
    pattern, allowed = RULES[rule]
    sources = [
        path
        for folder in ("csrc", "torchbind", "python/extension")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cpp")
    ]
    assert sources
    found = {
        str(path.relative_to(ROOT)) for path in sources if re.search(pattern, path.read_text())
    }
    assert found == allowed

"""Runs the GPU tests and the benchmark in short steps, the most valuable first, and reports.

`tools/dev gpu` builds, and then runs this. A step that is out of time is stopped, and its next run
goes on from there. The report covers every step that has run on this build.
"""

import json
import re
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path
from typing import TypedDict

SECONDS_FOR_A_STEP = 450
SECONDS_TO_STOP = 20
BENCH = "bench"
# The double's GPUs are threads, which would take hours over the whole benchmark.
BENCH_ON_THE_DOUBLE = ["--ranks", "2", "--sizes", "8", "4096"]
STEPS = {
    "values": "gpu/test_gpu_values.py",
    "checks": "faults/test_gpu_mismatch.py",
    BENCH: "",
    "hangs": "faults/test_gpu_hangs.py gpu/test_asking.py",
    "streams": "gpu/test_gpu_streams.py gpu/test_gpu_graphs.py",
    "faults": "faults/test_gpu_faults.py",
    "torch": "gpu/test_gpu_torch.py",
    "models": "gpu/test_gpu_cpp.py gpu/test_gpu_classic.py gpu/test_gpu_packages.py",
    "rules": "gpu/test_double.py",
    "waits": "faults/test_gpu_waits.py faults/test_chaos.py",
}
# Asking for a backend that cannot run makes the library say why.
DESCRIBE_MACHINE = """
import torch, dist_c10d as dist
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
nccl = ".".join(map(str, torch.cuda.nccl.version()))
print(torch.cuda.device_count(), "x", torch.cuda.get_device_name(), end=", ")
print(f"torch {torch.__version__}, NCCL {nccl}")
"""


class Result(TypedDict):
    seconds: int
    status: int
    is_cut_short: bool
    tests: dict[str, str]
    table: str


def run_step(step: str, arguments: list[str], earlier: Result | None) -> Result:
    tests = earlier["tests"] if earlier and earlier["is_cut_short"] else {}
    if step == BENCH:
        command = ["tools/bench/nccl.py", *arguments]
    else:
        command = ["-m", "pytest", "-m", "gpu", "--tb=short", "-v", *arguments]
        command += [f"test/{file}" for file in STEPS[step].split()]
        command += [f"--deselect={test}" for test in tests]
    # An interrupt lets pytest end its processes.
    limit = ["timeout", "--foreground", "-s", "INT", "-k", SECONDS_TO_STOP, SECONDS_FOR_A_STEP]
    start, lines = time.monotonic(), []
    with subprocess.Popen(
        [*map(str, limit), sys.executable, "-u", *command], stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    seconds, output = round(time.monotonic() - start), "".join(lines)
    tests |= re.findall(r"^(\S+::.+?) (PASSED|FAILED|ERROR|SKIPPED)\b", output, re.MULTILINE)
    return Result(
        seconds=seconds,
        status=process.returncode,
        is_cut_short=seconds >= SECONDS_FOR_A_STEP,
        tests=tests,
        table=output if step == BENCH else "",
    )


def failures_in(result: Result) -> list[str]:
    return [test for test, outcome in result["tests"].items() if outcome in ("FAILED", "ERROR")]


def is_good(result: Result) -> bool:
    nothing_selected = 5
    return result["status"] in (0, nothing_selected) and not failures_in(result)


def report(machine: str, results: dict[str, Result]) -> str:
    lines = [machine]
    for step in STEPS:
        if (result := results.get(step)) is None:
            lines.append(f"{step:8} not run")
            continue
        outcomes = list(result["tests"].values())
        words = [f"{outcomes.count(one)} {one.lower()}" for one in sorted(set(outcomes))]
        if result["is_cut_short"]:
            words.append("out of time: run it again for the rest")
        elif not is_good(result):
            words.append(f"exit status {result['status']}")
        lines.append(f"{step:8} {result['seconds']:3} s  {', '.join(words)}".rstrip())
        lines += [f"    {line}" for line in (*failures_in(result), *result["table"].splitlines())]
    return "\n".join(lines)


def main(build: str, *arguments: str) -> int:
    steps = list(takewhile(STEPS.__contains__, arguments))
    asked = subprocess.run([sys.executable, "-c", DESCRIBE_MACHINE], capture_output=True, text=True)
    if asked.returncode != 0:
        sys.exit(f"{asked.stderr}NCCL cannot run here")
    saved = Path(build, "gpu-steps.json")
    results: dict[str, Result] = json.loads(saved.read_text()) if saved.exists() else {}
    for_pytest = list(arguments[len(steps) :])
    for_bench = BENCH_ON_THE_DOUBLE if "CUDA double" in asked.stdout else []
    for step in steps or STEPS:
        results[step] = run_step(
            step, for_bench if step == BENCH else for_pytest, results.get(step)
        )
        saved.write_text(json.dumps(results))
    text = report(asked.stdout.strip(), results)
    Path(build, "gpu-report.txt").write_text(text + "\n")
    print(f"\n{text}")
    return int(not all(is_good(results[step]) for step in steps or STEPS))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

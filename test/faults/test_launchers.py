"""Real launchers start jobs on two hosts, whose own names are loopback there, as on Debian."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from namespaces import ADDRESSES, name_hosts, spawn, two_hosts
from remote_ranks import me

from support.board import wait_until

PROGRAM = """
import json, socket, torch, dist_c10d as dist
before = dist.world_info()
dist.init_process_group()
total = dist.functional.all_reduce(torch.tensor(10**before.rank)).item()
print(json.dumps([*before[:5], socket.gethostname(), total]) + "\\n", end="")
"""
TORCHRUN_VARIABLES = dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])


@pytest.fixture
def nodes(tmp_path):
    with two_hosts(**TORCHRUN_VARIABLES, DIST_C10D_KEY=None, HOME=tmp_path) as ranks:
        known = [f"127.0.1.1 node{i}\n{ADDRESSES[1 - i]} node{1 - i}" for i in (0, 1)]
        name_hosts(ranks, tmp_path, *known)
        yield ranks.without(1)


def output_of(*command):
    process = spawn(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    output, errors = process.communicate()
    if process.returncode != 0:
        raise RuntimeError(errors)
    return output


def reports(output):
    return sorted(map(json.loads, output.splitlines()))


def test_dist_c10d_launch(nodes):
    launch = ["dist-c10d", "launch", "-n", 1, "--no-label", "--nnodes", 2, "--master-addr", "node0"]
    calls = [
        node.start(output_of, *launch, "--node-rank", number, sys.executable, "-c", PROGRAM)
        for number, node in enumerate(nodes)
    ]
    assert reports("".join(call.value(within=100) for call in calls)) == [
        [0, 2, 0, 1, "node0", "node0", 11],
        [1, 2, 0, 1, "node0", "node1", 11],
    ]


SLURM_CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0({addresses[0]})
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/%n.spool
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
NodeName=node[0-1] NodeAddr={addresses[0]},{addresses[1]} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def start_daemon(*command):
    # Whatever it starts ends with its namespace of processes.
    confined = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    vars(me).setdefault("daemons", []).append(spawn(*confined, *command))


@pytest.fixture
def slurm(nodes, tmp_path):
    """The node from which to run srun."""
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "srun"])):
        pytest.skip("needs Slurm and munge (in Debian, slurm-wlm and munge)")
    configuration = tmp_path / "slurm.conf"
    configuration.write_text(SLURM_CONFIGURATION.format(folder=tmp_path, addresses=ADDRESSES))
    (tmp_path / "munge.key").write_bytes(os.urandom(32))
    (tmp_path / "munge.key").chmod(0o600)
    nodes.run(lambda: os.environ.update(SLURM_CONF=str(configuration)))

    files = [f"--{kind}-file={tmp_path}/munge.{kind}" for kind in ("key", "pid", "seed")]
    nodes[0].run(start_daemon, "munged", "-Ff", f"--socket={tmp_path}/munge", *files)
    wait_until((tmp_path / "munge").exists, 30, "munge")
    nodes[0].run(start_daemon, "slurmctld", "-D")
    nodes.run(start_daemon, "slurmd", "-D")
    states = ["sinfo", "--Node", "--noheader", "--format=%t"]
    wait_until(lambda: nodes[1].run(output_of, *states).split() == ["idle"] * 2, 60, "the nodes")
    return nodes[1]


@pytest.mark.on_request
@pytest.mark.deadline(600)
def test_srun(slurm):
    def srun(options):
        call = slurm.start(output_of, "srun", *options.split(), sys.executable, "-c", PROGRAM)
        return reports(call.value(within=150))

    for mpi in "none", "pmi2":
        assert srun(f"--mpi={mpi} --nodes=2 --ntasks=3") == [
            [0, 3, 0, 2, "node0", "node0", 111],
            [1, 3, 1, 2, "node0", "node0", 111],
            [2, 3, 0, 1, "node0", "node1", 111],
        ]
    assert srun("--mpi=pmi2 --nodelist=node1 --ntasks=2") == [
        [0, 2, 0, 2, "127.0.0.1", "node1", 11],
        [1, 2, 1, 2, "127.0.0.1", "node1", 11],
    ]


@pytest.mark.on_request
@pytest.mark.deadline(900)
def test_launchers_inside_slurm(slurm, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    program = f"{sys.executable} {tmp_path}/program.py"

    def sbatch(options, script):
        log = tmp_path / "log"
        command = [
            "sbatch",
            "--wait",
            f"--output={log}",
            *options.split(),
            f"--wrap={script} || true",
        ]
        slurm.start(output_of, *command).value(within=150)
        return log.read_text()

    def sums(output):
        lines = [line[line.index("[") :] for line in output.splitlines() if '"node' in line]
        return [(rank, size, total) for rank, size, *_, total in reports("\n".join(lines))]

    two = [(0, 2, 11), (1, 2, 11)]
    assert "put srun before the command" in sbatch("--ntasks=2", program)
    for launcher in [
        "srun",
        "dist-c10d launch --no-label -n 2",
        "mpirun.openmpi --allow-run-as-root --oversubscribe -n 2",
        "mpirun.mpich -n 2",
        f"srun -n 1 {sys.executable} -m torch.distributed.run --no-python --nproc-per-node 2",
    ]:
        output = sbatch("--nodes=1 --ntasks=2", f"{launcher} {program}")
        assert sums(output) == two, output

    agent = "--no-python --nnodes 2 --node-rank $SLURM_PROCID --master-addr " + ADDRESSES[0]
    for launcher in f"{sys.executable} -m torch.distributed.run", "dist-c10d launch --no-label":
        output = sbatch("--nodes=2 --ntasks=2", f"srun sh -c '{launcher} {agent} {program}'")
        assert sums(output) == two, output

    command = f"salloc -n4 srun --preserve-env -n2 {program}"
    assert sums(slurm.start(output_of, *command.split()).value(within=150)) == two

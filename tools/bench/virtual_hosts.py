"""Hosts made of namespaces on this machine, for the benchmark and the tests. It needs root.

Each has a name, an address and an interface called `wire`, which leads to its port on a switch.
Nothing leads outside, and nothing outlives this process and those that it starts on them.
"""

import ctypes
import os
import subprocess
from contextlib import ExitStack

CLONE_FS = 0x200
INTERFACE = "wire"


def without_preload() -> dict[str, str]:
    """A preloaded libtorch would cost each of the many short commands a second."""
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


def address_of(host: int) -> str:
    return f"192.0.2.{host + 1}"


class Namespaces:
    """A process holds them, until its input ends."""

    def __init__(self, name: str, stack: ExitStack) -> None:
        # UCX looks for interfaces in /sys, which shows those of whoever mounted it.
        script = f"mount -t sysfs sysfs /sys && hostname {name} && echo && exec cat"
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=without_preload(),
        )
        stack.enter_context(holder)
        assert holder.stdout
        if complaint := holder.stdout.readline().strip():
            raise OSError(complaint)
        self.pid = holder.pid

    def prefix(self) -> list[str]:
        """Makes the command that follows run here."""
        return ["nsenter", "--target", str(self.pid), "--net", "--mount", "--uts", "--wd=."]

    def run(self, command: str) -> None:
        words = [*self.prefix(), "sh", "-ec", command]
        subprocess.run(words, check=True, timeout=60, env=without_preload())

    def enter(self) -> None:
        """Moves the calling thread here, with those that it starts later."""
        libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
        libc.unshare(CLONE_FS)
        for kind in ("net", "uts", "mnt"):
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), "cannot enter a namespace")
        os.chdir(folder)

    def bytes_sent(self) -> int:
        """On the wire, with the packets' own headers."""
        with open(f"/proc/{self.pid}/root/sys/class/net/{INTERFACE}/statistics/tx_bytes") as count:
            return int(count.read())


class Cluster(ExitStack):
    def __init__(self, count: int, rate: str | None = None, bridged: bool = True) -> None:
        """`rate`, such as "1gbit", limits each link in each direction. Unless they are `bridged`,
        the switch's ports are left for the caller to join."""
        super().__init__()
        with ExitStack() as stack:
            self.switch = Namespaces("switch", stack)
            self.hosts = [Namespaces(f"host{number}", stack) for number in range(count)]
            self.switch.run("ip link add name bridge up type bridge")
            for number in range(count):
                self._plug_in(number, rate, bridged)
            self.push(stack.pop_all())

    def _plug_in(self, number: int, rate: str | None, bridged: bool) -> None:
        def limit(device: str) -> str:
            return f"tc qdisc add dev {device} root tbf rate {rate} burst 128k latency 50ms"

        host, port = self.hosts[number], f"port{number}"
        # The kernel takes a second to notice a link whose ends have the same index.
        self.switch.run(
            f"""ip link add name {port} index {100 + number} {"master bridge" * bridged} up \\
                type veth peer name {INTERFACE} netns {host.pid}
            {limit(port) if rate else ""}"""
        )
        host.run(
            f"""ip address add {address_of(number)}/24 dev {INTERFACE}
            ip link set lo up
            ip link set {INTERFACE} up
            {limit(INTERFACE) if rate else ""}"""
        )

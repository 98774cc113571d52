"""Runs a command in the current network namespace, and prints its network activity."""

import json
import subprocess
import sys
from pathlib import Path

import psutil

# An isolated interface, for Ray to bind to and for counting sent packets.
Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
for arguments in (
    "link set lo up",
    "link add outer type veth peer name void",
    "addr add 192.0.2.1/24 dev outer",
    "link set outer up",
    "link set void up",
    "route add default dev outer",
):
    subprocess.run(["ip", *arguments.split()], check=True)

listeners, seen_processes = set(), set()
command = psutil.Popen(sys.argv[1:], stdout=sys.stderr)
while True:
    listeners |= {c.laddr.ip for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN}
    seen_processes |= set(psutil.Process().children(recursive=True))
    try:
        status = command.wait(0.3)
        break
    except psutil.TimeoutExpired:
        pass
report = {
    "status": status,
    "listeners": sorted(listeners),
    "packets": psutil.net_io_counters(pernic=True)["outer"].packets_sent,
    "processes": len(seen_processes),
    "leaked_pids": [
        p.pid for p in seen_processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE
    ],
}
print(json.dumps(report))

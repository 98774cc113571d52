"""Kills one of Ray's processes for each name given, and prints the cause that is reported."""

import sys
import time
from contextlib import suppress

import psutil

from bathyal.config import ClusterConfig
from bathyal.distributed.client import connect
from bathyal.distributed.nodes import list_alive_nodes
from bathyal.errors import RayLostError

for command_part in sys.argv[1:]:
    try:
        with connect(None, ClusterConfig()) as client:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if command_part in " ".join(process.cmdline()[:5]):
                        process.kill()
            while client.run(list_alive_nodes):
                time.sleep(0.05)
    except RayLostError as error:
        print("cause:", error)

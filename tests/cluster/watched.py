"""Run a command as a user with no capabilities, and watch the ports: watched.py FOLDER COMMAND...

It keeps every address that was listened on, and every command line.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

folder, *command = sys.argv[1:]
process = subprocess.Popen(["unshare", "--map-user=1000", "--map-group=1000", *command])
listened, commands = set(), set()
while process.poll() is None:
    with contextlib.suppress(psutil.Error):
        ports = psutil.net_connections("inet")
        listened |= {own.laddr.ip for own in ports if not own.raddr and own.status != "CLOSE"}
        commands |= {" ".join(own.cmdline()) for own in psutil.Process().children(recursive=True)}
    time.sleep(0.05)
found = {"listened": sorted(listened), "commands": sorted(commands)}
Path(folder, f"watched-{os.getpid()}.json").write_text(json.dumps(found))
sys.exit(process.returncode)

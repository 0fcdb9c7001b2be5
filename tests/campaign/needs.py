"""What a machine must have to run a campaign."""

import os
import shutil
import subprocess
import sys

from support.servers.postgres import postgres_programs

# When its first process ends, so do all the others, and every mount and link goes with them.
UNSHARE = "setpriv --pdeathsig KILL unshare --net --mount --pid --fork --kill-child --mount-proc"
_PROGRAMS = "cc git ip java losetup mkfs.ext4 mvn nsenter redis-server setpriv unshare weed"


def lacking():
    if sys.platform != "linux" or os.geteuid():
        return ["root on Linux"]
    missing = [name for name in _PROGRAMS.split() if not shutil.which(name)]
    missing += [path for path in ("/dev/net/tun", "/dev/loop-control") if not os.path.exists(path)]
    missing += [] if postgres_programs() else ["PostgreSQL's server"]
    if missing or subprocess.run([*UNSHARE.split(), "true"], check=False).returncode:
        return missing or ["the right to make namespaces"]
    return []

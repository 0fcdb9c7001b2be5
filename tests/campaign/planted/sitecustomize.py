"""Python imports this wherever its folder is on the path. It alters beat and workers' children."""

import os
import sys

if {"--billiard-fork", "headrace_scheduler"} & set(sys.orig_argv):
    import inner_faults
    import safeguards

    inner_faults.plant()
    if os.environ["WITHOUT"]:
        safeguards.REMOVALS[os.environ["WITHOUT"]]()

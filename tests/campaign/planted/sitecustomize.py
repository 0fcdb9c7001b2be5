"""Python imports this wherever its folder is on the path. It alters only the workers' children."""

import os
import sys

if "--billiard-fork" in sys.argv:
    import inner_faults
    import safeguards

    inner_faults.plant()
    if os.environ["WITHOUT"]:
        safeguards.REMOVALS[os.environ["WITHOUT"]]()

"""Python imports this wherever its folder is on the path. It alters the processes that do work."""

import os
import sys

_IS_READER = sys.orig_argv[-2:] == ["headrace_workers", "reader"]

if _IS_READER or {"--billiard-fork", "headrace_scheduler", "reshard", "changes"} & set(
    sys.orig_argv
):
    import recording

    if os.environ["CAMPAIGN_IS_RELEASED"]:
        from headrace.cluster.inbox import Inbox
    else:
        import inner_faults
        import safeguards

        from headrace.cluster.inbox.inbox import Inbox

        recording.keep_deleted_files()
        recording.note_commits()
        if "changes" not in sys.orig_argv:
            inner_faults.plant()
        recording.note_syncs()  # A sync that is held, or that fails, does not get this far.
        if os.environ["CAMPAIGN_WITHOUT"]:
            safeguards.REMOVALS[os.environ["CAMPAIGN_WITHOUT"]]()
    recording.note_entries(Inbox)

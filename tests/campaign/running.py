"""One campaign, from the first host to the verdict."""

import os

from campaign.cluster import Cluster
from campaign.judge.draining import check_no_leaks, drain, maintenance_done
from campaign.judge.judge import Judge
from campaign.judge.logs import check_logs
from campaign.load.load import Load
from campaign.planted.recording import keep_deleted_files
from campaign.site.host import Site
from campaign.site.lake import DiskLake, S3Lake
from campaign.striking import Striker
from campaign.tables import SPECS

_OPERATIONS = {"moves of shards": b'"MOVE SHARD"', "commits of reshards": b'"RESHARD"'}


def run(folder, arguments):
    site = Site(folder)
    lake = {"disk": DiskLake, "s3": S3Lake}[arguments.storage](site)
    os.environ["HEADRACE_CACHE_DIR"] = str(folder / "cache")
    os.environ |= {"CAMPAIGN_CONTROL": str(site.control), "CAMPAIGN_LAKE": lake.url("")}
    keep_deleted_files()
    specs = [spec for spec in SPECS if spec.name in ("plain", *arguments.tables)]
    cluster = Cluster(site, lake, specs, folder / "kafka", arguments.without)
    cluster.start_released()
    (load := Load(cluster, arguments.seed)).start()
    (striker := Striker(cluster, load, arguments)).strike()
    striker.say("The faults have ended.")
    drain(cluster, load)
    striker.say("The cluster has drained.")
    (judge := Judge(cluster, load)).check()
    striker.say("Every version is right.")
    check_no_leaks(cluster)
    check_logs(cluster)
    commits = [path.read_bytes() for path in site.control.glob("kept/**/_delta_log/*.json")]
    done = {name: sum(text in each for each in commits) for name, text in _OPERATIONS.items()}
    for counts in (
        dict(striker.fired.most_common()),
        judge.figures,
        maintenance_done(cluster) | done,
    ):
        print("".join(f"\n{count:8,}  {name}" for name, count in counts.items()))
    print(f"\nSurvived {striker.fired.total():,} faults.", flush=True)

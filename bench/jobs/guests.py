"""The scripts that run on rxe, in the lab's guests.

Each takes the number of rounds. For each round of a job, it prints a line with tabs between the
job, the peer, the unit, pinwise's figure and the peer's.
"""

import subprocess

from .harness import ROOT
from .table import Row

SCRIPTS = ["perftest-ratio", "nfs-transfer", "nfs-folders", "rds-rxe"]


def rows(script: str, rounds: int) -> list[Row]:
    output = subprocess.check_output([ROOT / "bench" / script, str(rounds)], text=True)
    found: dict[str, Row] = {}
    for line in output.splitlines():
        job, peer, unit, ours, theirs = line.split("\t")
        row = found.setdefault(job, Row(job, "rxe", unit))
        row.ours.append(float(ours))
        row.peers.setdefault(peer, []).append(float(theirs))
    return list(found.values())

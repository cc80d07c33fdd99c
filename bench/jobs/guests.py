"""The scripts that run on rxe, in the lab's guests.

For each round of a job, a script prints a line with tabs between the job,
the peer, the unit, pinwise's figure and the peer's.
"""

import subprocess
import sys

from .harness import ROOT
from .table import Row

# Whether each takes a number of rounds. The others run one.
SCRIPTS = {"perftest-ratio": True, "nfs-transfer": True, "nfs-folders": False, "rds-rxe": False}


def rows(script: str, rounds: int) -> list[Row]:
    arguments = [str(rounds)] if SCRIPTS[script] else []
    output = subprocess.check_output([ROOT / "bench" / script, *arguments], text=True)
    found: dict[str, Row] = {}
    for line in output.splitlines():
        if "\t" not in line:
            # A guest has one console for its results and its remarks.
            print(line, file=sys.stderr)
            continue
        job, peer, unit, ours, theirs = line.split("\t")
        row = found.setdefault(job, Row(job, "rxe", unit))
        row.ours.append(float(ours))
        row.peers.setdefault(peer, []).append(float(theirs))
    return list(found.values())

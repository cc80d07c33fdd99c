"""The table of ratios, as Markdown."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

HEADER = """\
| Job | Device | pinwise | Its speed over each peer's, and the peer's figure |
|---|---|---|---|
"""


def short(number: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{number:.3g}'):,.10g}"


@dataclass
class Row:
    """Each round's figures. A side that was skipped has none."""

    job: str
    device: str
    unit: str
    ours: list[float] = field(default_factory=list)
    peers: dict[str, list[float]] = field(default_factory=dict)

    @property
    def is_rate(self) -> bool:
        """Whether more is better."""
        return self.unit.endswith("/s")

    def against(self, peer: str) -> str:
        theirs = self.peers[peer]
        if not theirs:
            return f"{peer} skipped"
        # A host whose speed drifts moves this less than it does the ratio of the medians.
        rounds = zip(self.ours, theirs, strict=True)
        ratio = median(a / b if self.is_rate else b / a for a, b in rounds)
        digits = 2 if ratio < 2 else 1 if ratio < 20 else 0
        return f"{ratio:.{digits}f}x {peer} ({short(median(theirs))})"

    def line(self) -> str:
        if not self.ours:
            return f"| {self.job} | {self.device} | skipped | |"
        peers = "; ".join(sorted(map(self.against, self.peers), key=worst)) or "No peer"
        return f"| {self.job} | {self.device} | {short(median(self.ours))} {self.unit} | {peers} |"


def worst(text: str) -> float:
    ratios = re.findall(r"(?:^|[|;] )(\d+(?:\.\d+)?)x ", text)
    return min(map(float, ratios), default=math.inf)


def render(lines: list[str]) -> str:
    return HEADER + "\n".join(sorted(lines, key=worst))


def merge(page: Path, lines: list[str]) -> None:
    """Replaces the rows of the same job and device. One that was skipped replaces none."""
    before, after = page.read_text().split(HEADER)
    old = re.match(r"(\|.*\n)*", after)
    assert old
    rows: dict[tuple[str, ...], str] = {}
    for line in old[0].splitlines() + lines:
        key = tuple(line.split("|")[1:3])
        if "skipped" not in line or key not in rows:
            rows[key] = line
    page.write_text(f"{before}{render(list(rows.values()))}\n{after[old.end() :]}")

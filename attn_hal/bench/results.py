"""What a run measured, to and from JSON."""

import dataclasses
import json
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attn_hal.hal.files import read_json


@dataclass
class Cell:
    """One contender on one workload. `status` is ok, differs (timed, but given no ratio), failed or skipped."""

    peer: bool
    status: str = "ok"
    us: float | None = None
    error: float | None = None
    scratch_bytes: int | None = None
    variant: str = ""
    note: str = ""

    def __post_init__(self) -> None:
        if self.status not in ("ok", "differs", "failed", "skipped"):
            raise ValueError(f"status is {self.status!r}, expected ok, differs, failed or skipped")


@dataclass
class Row:
    name: str
    cells: dict[str, Cell]
    floor_us: float | None = None
    compared_with: str | None = None
    cold: bool = True  # the copies of the inputs exceeded the last-level cache

    def times(self, peer: bool) -> dict[str, float]:
        return {name: c.us for name, c in self.cells.items() if c.peer == peer and c.status == "ok" and c.us}

    @property
    def best_peer(self) -> str | None:
        """The fastest peer that agreed; where there is none, the `torch` provider stands in."""
        peers = self.times(peer=True)
        stand_in = "torch" if "torch" in self.times(peer=False) else None
        return min(peers, key=peers.__getitem__, default=stand_in)

    @property
    def speedups(self) -> dict[str, float]:
        """Each provider's speed as a multiple of the best peer's."""
        best, ours = self.best_peer, self.times(peer=False)
        if best is None:
            return {}
        theirs = (self.times(peer=True) | ours)[best]
        return {name: theirs / us for name, us in ours.items() if name != best}

    def __str__(self) -> str:
        def describe(name: str, cell: Cell) -> str:
            parts = [
                name,
                f"{cell.us:.1f} µs" if cell.us else "",
                f"{self.speedups[name]:.3f}×" if name in self.speedups else "",
                f"[{cell.status}: {cell.note}]" if cell.status != "ok" else "",
            ]
            return " ".join(filter(None, parts))

        shown = [describe(name, c) for name, c in self.cells.items() if not (c.peer and c.status == "skipped")]
        return f"{self.name}: " + ", ".join([f"estimate {self.floor_us:.1f} µs", *shown] if self.floor_us else shown)


@dataclass
class Report:
    hardware: str
    versions: dict[str, str]
    read_gb_s: float
    gemm_tflop_s: float
    batch_invariant: bool = False
    rows: list[Row] = field(default_factory=list)

    @property
    def geometric_means(self) -> dict[str, float]:
        """Of each provider's speed-ups, over the rows where it has one."""
        names = dict.fromkeys(name for row in self.rows for name in row.speedups)
        return {n: statistics.geometric_mean(r.speedups[n] for r in self.rows if n in r.speedups) for n in names}

    @property
    def worst_rows(self) -> dict[str, Row]:
        """The row of each provider's least speed-up."""

        def worst(name: str) -> Row:
            return min(self.rows, key=lambda row: row.speedups.get(name, math.inf))

        return {name: worst(name) for name in self.geometric_means}

    @property
    def sound(self) -> bool:
        """Some provider was timed, none failed, and no output differed."""
        cells = [cell for row in self.rows for cell in row.cells.values()]
        ours = {cell.status for cell in cells if not cell.peer}
        return "ok" in ours and "failed" not in ours and all(cell.status != "differs" for cell in cells)

    def to_json(self) -> str:
        content: dict[str, Any] = dataclasses.asdict(self) | {"geometric_means": self.geometric_means}
        content["worst"] = {n: {"row": row.name, "speedup": row.speedups[n]} for n, row in self.worst_rows.items()}
        for row, saved in zip(self.rows, content["rows"], strict=True):
            saved |= {"best_peer": row.best_peer, "speedups": row.speedups}
        return json.dumps(content, indent=1)

    @classmethod
    def load(cls, path: Path) -> "Report":
        content = read_json(path)
        try:
            rows = []
            for saved in content["rows"]:
                cells = {name: Cell(**cell) for name, cell in saved["cells"].items()}
                rows.append(Row(saved["name"], cells, saved["floor_us"], saved["compared_with"], saved["cold"]))
            rates = float(content["read_gb_s"]), float(content["gemm_tflop_s"])
            report = cls(content["hardware"], dict(content["versions"]), *rates, content["batch_invariant"], rows)
            report.to_json()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a saved run of `attn-hal bench`: {error!r}") from None
        return report

"""A report as a table. It is valid Markdown, so it can be pasted into a page."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from attn_hal.bench.results import Cell, Report, Row


def describe_machine(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    rates = f"read {report.read_gb_s:,.0f} GB/s, GEMM {report.gemm_tflop_s:,.{1 + (report.gemm_tflop_s < 10)}f} TFLOP/s"
    return f"{report.hardware}; {versions}; {rates}" + "; batch-invariant" * report.batch_invariant


def _microseconds(us: float | None) -> str:
    return "" if us is None else f"{us:,.{int(us < 1000)}f}"


def _time(cell: Cell | None) -> str:
    if cell is None or cell.status == "skipped":
        return ""
    return _microseconds(cell.us) if cell.status == "ok" else cell.status


def _scratch(row: Row) -> str:
    sizes = [cell.scratch_bytes for cell in row.cells.values() if not cell.peer and cell.scratch_bytes is not None]
    return f"{max(sizes) / 2**20:.1f}" if sizes else ""


def _notes(report: Report) -> list[str]:
    notes: dict[str, list[str]] = {}
    for row in report.rows:
        for name, cell in row.cells.items():
            if cell.note and not (cell.peer and cell.status == "skipped"):
                notes.setdefault(f"{name} {cell.status}: {cell.note}", []).append(row.name)
        if not row.cold:
            notes.setdefault("the inputs fit in the last-level cache", []).append(row.name)
        if row.best_peer == "torch" and row.speedups:
            notes.setdefault("no peer ran, so the ratio is to torch", []).append(row.name)
    for name, row in report.worst_rows.items():
        notes[f"the worst row of {name}"] = [row.name]
    return [f"{', '.join(rows)}: {note}" for note, rows in notes.items()]


def print_table(report: Report) -> None:
    rows, means = report.rows, report.geometric_means
    timed = list(dict.fromkeys(name for row in rows for name, cell in row.cells.items() if _time(cell)))
    columns = {"Estimate µs": [_microseconds(row.floor_us) for row in rows]}
    columns |= {f"{name} µs": [_time(row.cells.get(name)) for row in rows] for name in timed}
    for name, mean in means.items():
        ratios = [f"{row.speedups[name]:.2f}×" if name in row.speedups else "" for row in rows]
        columns[f"{name} vs best peer"] = [*ratios, f"{mean:.2f}×", f"{report.worst_rows[name].speedups[name]:.2f}×"]
    columns["Scratch MiB"] = [_scratch(row) for row in rows]
    columns = {title: cells for title, cells in columns.items() if any(cells)}

    table = Table("Workload", box=box.MARKDOWN)
    for title in columns:
        table.add_column(title, justify="right")
    for index, name in enumerate([row.name for row in rows] + ["geometric mean", "worst"] * bool(means)):
        table.add_row(Text(name), *("".join(cells[index : index + 1]) for cells in columns.values()))
    # Wide enough for any table: a wrapped line can still be read, and a cut figure can't.
    console = Console(width=1000, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        console.print(describe_machine(report), table, *_notes(report), sep="\n")
    text = "\n".join(line.rstrip() for line in captured.get().splitlines())
    print(text.encode(console.encoding, "replace").decode(console.encoding))

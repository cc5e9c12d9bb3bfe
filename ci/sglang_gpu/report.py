"""Judges the jobs' results, and prints them."""

import json
import re
from dataclasses import replace
from pathlib import Path
from statistics import median

from ci.sglang_gpu.jobs import OURS, OWN, Job

# Two sound engines choose other tokens at near ties, so their errors over 1,000 tokens differ by this much at most.
_MEAN_SLACK, _LARGEST_SLACK = 1.25, 2.5


def read(folder: Path) -> dict:
    """A job's result, with what its logs say. Empty if the job did not finish."""
    if not (folder / "result.json").exists():
        return {}
    result, compiles = json.loads((folder / "result.json").read_text()), folder / "compiles"
    notes = [line.split() for line in compiles.read_text().splitlines()] if compiles.exists() else []
    late = {kernel for time, _, kernel in notes if float(time) > result["ready at"]}
    early = {kernel for *_, kernel in notes} - late
    providers = sorted(set(re.findall(r"attn_hal: (\w+) serves", (folder / "log").read_text())))
    return result | {"compiles": len(early), "late compiles": len(late), "providers": providers}


def faults(job: Job, results: dict[Job, dict]) -> list[str]:
    result = results[job]
    if not result:
        return ["did not finish"]
    if job.backend not in OURS:
        return []
    checks = {
        "our GPU kernels did not serve every call": result["providers"] == ["triton"] and result["compiles"] > 0,
        "our kernels compiled after it was ready": job.task == "unwarmed" or not result["late compiles"],
        "drafts were hardly accepted": result.get("tokens per verify", 2) > 1.5,
    } | {f"other bits {case}": same for case, same in result.get("same bits", {}).items()}
    # Verification hides a draft model's faults from the errors, but not from the share of drafts that it accepts.
    if accepted := results.get(replace(job, backend=OWN), {}).get("tokens per verify"):
        checks["fewer drafts accepted than on SGLang's own backend"] = result["tokens per verify"] > 0.9 * accepted
    if errors := result.get("errors"):
        own = results.get(replace(job, backend=OWN, task="check"), {}).get("errors")
        checks["the model hardly depends on attention"] = errors["if wrong"] > 10 * errors["mean"]
        checks["further from float32 than SGLang's own backend, or that did not run"] = own and (
            errors["mean"] <= _MEAN_SLACK * own["mean"] and errors["largest"] <= _LARGEST_SLACK * own["largest"]
        )
    return [fault for fault, holds in checks.items() if not holds]


def show(results: dict[Job, dict]) -> bool:
    """Whether all is well."""
    for job, result in results.items():
        figures = {name: value for name, value in result.items() if name not in ("ready at", "rates")}
        rounded = re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.3g}", json.dumps(figures).replace('"', ""))
        print(f"{job}: {'; '.join(faults(job, results)).upper() or 'ok'} {rounded}")
    rates = [
        (load, str(job), each) for job, result in results.items() for load, each in result.get("rates", {}).items()
    ]
    for load, name, each in sorted(rates):
        print(f"{load:20} {name:32} {median(each):7,.0f} tokens/s ({min(each):,.0f} to {max(each):,.0f})")
    return not any(faults(job, results) for job in results)

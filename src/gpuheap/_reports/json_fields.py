"""A report for programs. docs/reference/reports.md lists the keys."""

from gpuheap._analysis.calls import Site
from gpuheap._analysis.holders import Grouping, Holder
from gpuheap._analysis.job import Job
from gpuheap._analysis.process import Moment, Process


def job_fields(job: Job) -> dict[str, object]:
    return {
        "findings": [finding.as_json() for finding in job.findings],
        "outlier": job.outlier and job.outlier._asdict(),
        "traces": [{"name": name} | _process(process) for name, process in job.processes.items()],
    }


def _process(process: Process) -> dict[str, object]:
    return {
        "path": process.path,
        "rank": process.header.rank,
        "pid": process.header.pid,
        "seconds": process.end_ns / 1e9,
        "allocations": process.allocations,
        "peak_live_bytes": process.peak_live_bytes,
        "peak_held_bytes": process.peak_held_bytes,
        "would_hold_bytes": process.would_hold_bytes,
        "turns": process.steps,
        "peak": _moment(process.peak),
        "at": process.chosen and _moment(process.chosen),
        "out_of_memory": [
            {
                "seconds": refusal.time_ns / 1e9,
                "nbytes": refusal.nbytes,
                "allocated_at": _site(refusal.site),
                "message": refusal.explanation,
            }
            for refusal in process.refusals
        ],
        "notes": process.notes,
    }


def _moment(moment: Moment) -> dict[str, object]:
    return {"seconds": moment.time_ns / 1e9, "nbytes": moment.nbytes} | {
        f"by_{by}": [_holder(by, holder) for holder in holders]
        for by, holders in moment.holders.items()
    }


def _holder(by: Grouping, holder: Holder) -> dict[str, object]:
    fields = {"label": holder.label, "nbytes": holder.nbytes, "blocks": holder.blocks}
    return fields | {"allocated_at": _site(holder.site)} if by is Grouping.LINE else fields


def _site(site: Site | None) -> dict[str, object] | None:
    return site and site.as_json()

"""A report as one HTML file that needs no network."""

import importlib.metadata
import importlib.resources
from typing import NamedTuple

import jinja2

import gpuheap
from gpuheap._analysis.job import Job
from gpuheap._base.sizes import format_size
from gpuheap._reports.finding_text import place
from gpuheap._reports.page.charts import Charts
from gpuheap._reports.phrases import TITLES, command_of, remarks, seconds

WITHOUT_CHARTS = "The page has no charts, since plotly is missing. Run `pip install plotly`."

_MOST_FINDINGS = 200
_MOST_REFUSALS = 3
_SCRIPTS = ["common", "timeline", "flame", "table", "main"]


class Plotly(NamedTuple):
    script: str
    licence: str


def render(job: Job, charts: dict[str, Charts], plotly: Plotly | None) -> str:
    """Return the page. `charts` is keyed by the path of each process's recording."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    pages.filters |= {"size": format_size, "seconds": seconds, "remarks": remarks, "place": place}
    own = importlib.resources.files(__name__)
    focus = job.processes[job.focus]
    return pages.get_template("report.html").render(
        job=job,
        title=command_of(focus) or focus.path,
        version=gpuheap.__version__,
        most_findings=_MOST_FINDINGS,
        most_refusals=_MOST_REFUSALS,
        data={
            "groupings": list(TITLES.items()),
            "focus": list(job.processes).index(job.focus),
            "processes": [
                {"name": name} | charts[process.path] for name, process in job.processes.items()
            ],
        },
        style=(own / "report.css").read_text("utf-8"),
        scripts=[(own / f"{name}.js").read_text("utf-8") for name in _SCRIPTS],
        plotly=plotly,
        without_charts=WITHOUT_CHARTS,
    )


def find_plotly() -> Plotly | None:
    """Read Plotly's script from its package, without the slow import of the package."""
    try:
        files = {file.name: file for file in importlib.metadata.files("plotly") or []}
        return Plotly(files["plotly.min.js"].read_text(), files["LICENSE.txt"].read_text())
    except (importlib.metadata.PackageNotFoundError, KeyError, OSError):
        return None

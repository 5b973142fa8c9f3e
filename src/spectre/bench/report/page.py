"""The report as one HTML file that needs nothing else."""

from pathlib import Path

import jinja2

from spectre.bench.report import plots, summary
from spectre.bench.results import Results, by_load_and_name


def render(results: Results) -> str:
    sections = []
    for load, table in summary.tables(results.runs).items():
        compared = [each for each in by_load_and_name(results.runs) if each.runs[0].load == load]
        drawn = {"overview": plots.overview(compared), "timelines": plots.timelines(compared)}
        sections.append({"load": load, "table": table, **drawn})
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(results=results, sections=sections, errors=summary.errors(results.runs))

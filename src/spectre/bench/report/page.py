"""The report as one HTML file that needs nothing else."""

from pathlib import Path

import jinja2

from spectre.bench.report import plots, summary
from spectre.bench.results import Results


def render(results: Results) -> str:
    sections = [
        {
            "load": load,
            "figures": summary.figures(compared),
            "categories": summary.categories(compared),
            "overview": plots.overview(compared),
            "timelines": plots.timelines(compared),
        }
        for load, compared in summary.by_load(results.runs).items()
    ]
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(
        results=results,
        setup=summary.heading(results) | results.setup,
        sections=sections,
        scores=results.scores and summary.scores(results.scores),
        errors=summary.errors(results.runs) + summary.notes(results.runs),
    )

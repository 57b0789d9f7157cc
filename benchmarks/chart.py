"""Draws docs/performance.png from the tables in docs/performance.md, so that the two agree.

python -m benchmarks.chart
"""

import re

from matplotlib.figure import Figure

from benchmarks.common import ROOT

# Maps the label of a table row to the title of its panel.
PANEL_TITLES = {
    "Blocked per save, full training": "Blocked per save of 3 GB, on a GPU (ms)",
    "Added to a fit of 8.0 s, s": "Added by ten saves of a fine-tune (s)",
    "Steps repeated at tpukit's interval, %": "Steps repeated with a kill a minute (%)",
    "1 x 512 MB, s": "Uploading one 512 MB file (s)",
}


def parse_row(markdown, label):
    """Returns the median, minimum and maximum by column, for the table row named `label`."""
    table = next(block for block in markdown.split("\n\n") if f"| {label} |" in block)
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    cells = zip(rows[0][1:], next(row for row in rows if row[0] == label)[1:], strict=True)
    matches = {name: re.fullmatch(r"(\S+) \((\S+) to (\S+)\)", cell) for name, cell in cells}
    return {name: list(map(float, match.groups())) for name, match in matches.items() if match}


def plot_results(markdown):
    figure = Figure((10, 5), layout="constrained")
    for axis, (label, title) in zip(figure.subplots(2, 2).flat, PANEL_TITLES.items(), strict=True):
        for name, (median, minimum, maximum) in parse_row(markdown, label).items():
            color = "C0" if name.startswith("tpukit") else "0.75"
            axis.barh(name, median, xerr=[[median - minimum], [maximum - median]], color=color)
        axis.set_title(title, loc="left", fontsize=11)
        axis.invert_yaxis()
        axis.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    plot_results((ROOT / "docs/performance.md").read_text()).savefig(
        ROOT / "docs/performance.png", dpi=90
    )

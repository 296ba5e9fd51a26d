"""Draws docs/performance.png from the table below it: python -m tools.chart"""

import pathlib
import re

from matplotlib.figure import Figure

PAGE = pathlib.Path(__file__).parents[1] / "docs/performance.md"


def main() -> None:
    _, _, below = PAGE.read_text("utf-8").partition("(performance.png)")
    table = re.search(r"^\| ---.*?\n(.*?)\n\n", below, re.M | re.S)[1]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()]
    speeds = {row[0].replace("`", ""): float(row[3].removesuffix("x")) for row in reversed(rows)}
    figure = Figure((8, 0.25 * len(speeds) + 1), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if speed >= 1 else "tab:red" for speed in speeds.values()]
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colors), fmt=" %.2fx")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Speed over the best PyTorch, float32 on 2 cores")
    axes.margins(x=0.12, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()

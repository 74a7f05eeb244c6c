"""Write exhibits as one PNG per figure, with all rows in a JSON file and a Markdown page."""

import io
import logging
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from pathlib import Path

import msgspec
from matplotlib.figure import Figure
from PIL import Image

from streamdet_tools.reproduction.exhibits import Exhibit, ExhibitOptions, Row

log = logging.getLogger(__name__)


def build_exhibits(papers: Iterable[str], options: ExhibitOptions) -> Iterator[Exhibit]:
    for paper in papers:
        yield from import_module(f"{__package__}.{paper}").build_exhibits(options)


def write_exhibits(
    exhibits: Iterable[Exhibit], output_directory: Path, *, quick: bool = False
) -> None:
    """Update the files after each exhibit, so that an interrupted run keeps its results."""
    output_directory.mkdir(parents=True, exist_ok=True)
    sections, results = ["# The papers' tables and figures"], {}
    if quick:
        sections.append("This was a quick run on few samples. Do not quote its numbers.")
    for name, title, rows, figure in exhibits:
        sections.append(f"## {title}")
        if figure is not None:
            _save_palette_png(figure, output_directory / f"{name}.png")
            sections.append(f"![{name}]({name}.png)")
        if rows:
            sections.append(_format_table(rows))
        results[name] = {"title": title, "rows": rows}
        # msgspec cannot encode NumPy scalars.
        encoded = msgspec.json.encode({"quick": quick, "exhibits": results}, enc_hook=float)
        (output_directory / "results.json").write_bytes(msgspec.json.format(encoded) + b"\n")
        (output_directory / "results.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        log.info("wrote %s", name)


def _format_table(rows: Sequence[Row]) -> str:
    """Return a Markdown table with one column per distinct key in `rows`."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    body = ([_format_cell(row.get(name)) for name in names] for row in rows)
    lines = [list(map(_format_cell, names)), ["---"] * len(names), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return (value or "").replace("|", r"\|")
    return (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}").replace("-", "−")


def _save_palette_png(figure: Figure, path: Path) -> None:
    """A 256-colour palette reduces the file to about a third of the size."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    image = Image.open(buffer).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)

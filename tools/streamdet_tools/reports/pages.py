"""A report, rendered as an image or as a self-contained HTML page."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any, NamedTuple

from matplotlib import style
from matplotlib.figure import Figure, SubFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from streamdet.errors import StreamdetError
from streamdet_tools.reports import formats
from streamdet_tools.reports.descriptions import Row, sanitise_text, wrap_rows

_WIDTH, _LINE_HEIGHT = 11, 0.185  # inches
_MAX_LINES = 80
_GOOD_COLOUR, _BAD_COLOUR = "#1a6b34", "#b3261e"
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # user-supplied names are not TeX
    "svg.fonttype": "none",  # so that the viewer's fonts draw any script
    "svg.hashsalt": "streamdet",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 7),
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em;
       color: #222; background: #fff; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin: 1.5em 0 .4em } img { width: 100% }
th, td { text-align: left; vertical-align: top; padding: .1em 1.5em .1em 0 }
th { white-space: nowrap }
</style>
"""


class Section(NamedTuple):
    heading: str
    height: float
    """In inches."""
    draw: Callable[[SubFigure], None]


@dataclass
class Report:
    title: str
    rows: Sequence[Row]
    sections: Sequence[Section]
    table: Sequence[Sequence[str]] = ()
    """Column names, and then rows. Only the HTML page shows it."""
    table_heading: str = ""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report in the format of the suffix of `path`: .png, .svg, .pdf or .html."""
        path = formats.validate_path(path)
        suffix = path.suffix.lower()[1:]
        content = (
            self.html().encode() if suffix == "html" else _render_figure(self.figure(), suffix)
        )
        try:
            path.write_bytes(content)
        except OSError as error:
            raise StreamdetError(f"cannot write {path}: {error.strerror}") from None

    def figure(self) -> Figure:
        """Return the text and the plots as one matplotlib figure."""
        lines = wrap_rows(self.rows, 128)
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [("", "… the .html version of this report has the rest")]
        header = Section(self.title, _LINE_HEIGHT * len(lines), partial(_draw_text, lines))
        return _stack_sections([header, *self.sections], with_headings=True)

    def _repr_png_(self) -> bytes:
        """Jupyter calls it. The page's style sheet would restyle the whole notebook."""
        return _render_figure(self.figure(), "png")

    def html(self) -> str:
        """Return an HTML page with no scripts and no external assets."""
        parts = [_HEAD, _format_tag("title", self.title), _format_tag("h1", self.title), "<table>"]
        parts += [
            f"<tr{_get_row_style(heading, text)}>"
            f"{_format_tag('th', heading)}{_format_tag('td', text)}</tr>"
            for heading, text in wrap_rows(self.rows, 10**9)
        ]
        parts.append("</table>")
        for section in self.sections:
            svg = _render_figure(_stack_sections([section], with_headings=False), "svg")
            parts.append(_format_tag("h2", section.heading))
            alt_text, encoded = (
                escape(sanitise_text(section.heading)),
                base64.b64encode(svg).decode(),
            )
            parts.append(f'<img alt="{alt_text}" src="data:image/svg+xml;base64,{encoded}">')
        if len(self.table) > 1:
            parts += [_format_tag("h2", self.table_heading), "<table>"]
            for index, row in enumerate(self.table):
                cells = "".join(_format_tag("td" if index else "th", cell) for cell in row)
                parts.append(f"<tr>{cells}</tr>")
            parts.append("</table>")
        return "\n".join([*parts, "</html>\n"])


def _get_emphasis(heading: str, text: str) -> str | None:
    """The colour of a row that must stand out."""
    if heading == "Verdict":
        return _GOOD_COLOUR if text.startswith("READY") else _BAD_COLOUR
    return None


def _get_row_style(heading: str, text: str) -> str:
    colour = _get_emphasis(heading, text)
    return f' style="color: {colour}; font-weight: bold; font-size: 1.2em"' if colour else ""


def _format_tag(name: str, text: str) -> str:
    return f"<{name}>{escape(sanitise_text(text))}</{name}>"


@contextmanager
def _apply_style() -> Iterator[None]:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def _stack_sections(sections: Sequence[Section], *, with_headings: bool) -> Figure:
    heights = [section.height + 0.4 * with_headings for section in sections]
    with _apply_style():
        layout = ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.05, hspace=0, wspace=0)
        figure = Figure(figsize=(_WIDTH, sum(heights)), layout=layout)
        subfigures = figure.subfigures(len(sections), squeeze=False, height_ratios=heights)
        for section, subfigure in zip(sections, subfigures.flat, strict=True):
            if with_headings:
                heading = sanitise_text(section.heading, 110)
                subfigure.suptitle(heading, x=0.012, ha="left", weight="bold", size=11)
            section.draw(subfigure)
    return figure


def _draw_text(lines: Sequence[Row], subfigure: SubFigure) -> None:
    axes = subfigure.subplots()
    axes.set_axis_off()
    for index, (heading, text) in enumerate(lines):
        height = 1 - (index + 0.7) / len(lines)
        axes.text(0.002, height, heading, weight="bold", in_layout=False)
        colour = _get_emphasis(heading, text)
        weight = "bold" if colour else "normal"
        axes.text(0.125, height, text, color=colour or "black", weight=weight, in_layout=False)


def _render_figure(figure: Figure, image_format: str) -> bytes:
    buffer = io.BytesIO()
    with _apply_style():
        figure.savefig(buffer, format=image_format, dpi=110)
    return buffer.getvalue()

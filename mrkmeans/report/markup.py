"""HTML and SVG builders. Every string that is not an Element is escaped, so user text cannot become markup."""

import functools
import html
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mrkmeans.report.formatting import format_number


class Element(str):
    """Escaped markup. Concatenating these is several times faster than serializing an element tree."""


type HtmlContent = str | Iterable[HtmlContent] | None
SummaryFields = list[tuple[str, str]]

# The elements that have no closing tag.
SELF_CLOSING_TAGS = frozenset(("meta", "path", "circle"))
# Ten colors, which is approximately the maximum that is distinguishable in small markers.
PALETTE = ("#2f6fb7", "#e8821e", "#2e9a55", "#d03a3a", "#8a5fc0", "#17b0c4", "#8c5a3c", "#e377c2", "#b0ab1c", "#26324a")
GRAY = "#999"
# Control characters other than tab and line breaks, and bidirectional formatting characters.
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def render_tag(name: str, /, *content: HtmlContent, **attributes: object) -> Element:
    """Return an element with `content`. The attribute `class_` becomes `class`, and `stroke_width` `stroke-width`."""
    start_tag = name
    for key, value in attributes.items():
        start_tag += f' {_to_attribute_name(key)}="{html.escape(_escape_controls(str(value)))}"'
    return Element(
        f"<{start_tag}/>" if name in SELF_CLOSING_TAGS else f"<{start_tag}>{_render_content(content)}</{name}>"
    )


def render_document(title: str, *sections: HtmlContent) -> str:
    """Return a complete HTML page with no external resources and no scripts."""
    head_element = render_tag(
        "head",
        render_tag("meta", charset="utf-8"),
        render_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        render_tag(
            "meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"
        ),
        render_tag("title", f"mrkmeans: {title}"),
        render_tag("style", Element(Path(__file__).with_name("style.css").read_text())),
    )
    page = render_tag("html", head_element, render_tag("body", render_tag("h1", title), sections), lang="en")
    return "<!doctype html>\n" + page


def render_section(title: str, *content: HtmlContent) -> Element:
    return render_tag("section", render_tag("h2", title), content)


def render_summary_fields(fields: Iterable[tuple[str, HtmlContent]]) -> Element:
    return render_tag("dl", [(render_tag("dt", name), render_tag("dd", text)) for name, text in fields])


def render_table(header: Sequence[str], rows: Iterable[Sequence[HtmlContent]], text_column_count: int = 1) -> Element:
    """Return a table whose first `text_column_count` columns are text. The others are numeric, and right-aligned."""

    def render_row(tag_name: str, cells: Sequence[HtmlContent]) -> Element:
        text_cells = [render_tag(tag_name, cell) for cell in cells[:text_column_count]]
        return render_tag(
            "tr", text_cells, [render_tag(tag_name, cell, class_="numeric") for cell in cells[text_column_count:]]
        )

    return render_tag(
        "table",
        render_tag("thead", render_row("th", header)),
        [render_row("td", row) for row in rows],
        class_="bordered",
    )


def render_numeric_table(header: Sequence[str], rows: Iterable[Sequence[float]]) -> Element:
    return render_tag(
        "div", render_table(header, ([format_number(value) for value in row] for row in rows), 0), class_="wide"
    )


def render_warnings(texts: Iterable[str]) -> list[Element]:
    return [render_tag("p", text, class_="note") for text in texts]


def render_tiles(key_metrics: Iterable[tuple[str, str, str]]) -> Element:
    """Return a row of tiles, one for each (title, value, explanation) in `key_metrics`."""
    tiles = [
        render_tag("div", render_tag("small", title), render_tag("b", value), render_tag("p", explanation))
        for title, value, explanation in key_metrics
    ]
    return render_tag("div", tiles, class_="tiles")


def render_bar(fraction: float, color: str = PALETTE[0]) -> Element:
    """Return a bar that fills `fraction` of its container's width."""
    return render_tag("span", style=f"width:{fraction:.0%};background:{color}", class_="bar")


def get_cluster_color(cluster: int) -> str:
    """Return the CSS color of `cluster`. Outliers (cluster -1) are gray."""
    return GRAY if cluster < 0 else PALETTE[cluster % len(PALETTE)]


def _escape_controls(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


@functools.cache
def _to_attribute_name(key: str) -> str:
    return key.rstrip("_").replace("_", "-")


def _render_content(content: Iterable[HtmlContent]) -> str:
    """Return the markup of elements, text and nested lists of them, skipping None."""
    parts: list[str] = []
    for item in content:
        if isinstance(item, str):
            parts.append(item if isinstance(item, Element) else html.escape(_escape_controls(item), quote=False))
        elif item is not None:
            parts.append(_render_content(item))
    return "".join(parts)

"""Rendering of the report as plain text, and as HTML with no script and no style sheet."""

import textwrap
from html import escape

import pandas as pd

from pyg_fair_impute.report.findings import Findings
from pyg_fair_impute.report.formatting import format_name
from pyg_fair_impute.report.summary import Leakage, summarize_findings
from pyg_fair_impute.report.tables import build_tables

_LINE_WIDTH = 100
_MIN_NAME_WIDTH = 16
# These keep a notebook from typesetting a name such as $a$.
_NO_MATH_CLASSES = "tex2jax_ignore mathjax_ignore"
# Translucent, so that it is readable on light and dark themes.
_HIGHLIGHTED_ROW_TAG = '<tr style="background:rgba(213,94,0,0.18)">'


def render_text(findings: Findings, leakage: Leakage, max_rows: int) -> str:
    lines = [f"Audit of {findings.imputer_description}", *summarize_findings(findings, leakage)]
    header = "\n".join(textwrap.fill(line, _LINE_WIDTH, subsequent_indent="  ") for line in lines)
    sections = [header]
    for table in build_tables(findings, max_rows):
        sections.append(f"{table.title}:\n{_render_text_table(table.frame)}")
    return "\n\n".join(sections)


def _render_text_table(frame: pd.DataFrame) -> str:
    """Align the columns of ``frame``, truncating the names in its first to fit the line width."""
    headers = pd.MultiIndex.from_tuples(header.rpartition("\n")[::2] for header in frame)
    values = frame.set_axis(headers, axis=1).iloc[:, 1:]
    lines = values.to_string(index=False, sparsify=False).splitlines()
    names = [*headers[0], *frame.iloc[:, 0]]
    available_width = max(_MIN_NAME_WIDTH, _LINE_WIDTH - 2 - len(lines[-1]))
    width = min(max(map(len, names)), available_width)
    rows = zip(names, lines, strict=True)
    return "\n".join(f"{format_name(name, width):{width}}  {line}".rstrip() for name, line in rows)


def render_html(findings: Findings, leakage: Leakage, max_rows: int | None) -> str:
    elements = [
        f'<div class="{_NO_MATH_CLASSES}">',
        f"<p><strong>Audit of</strong> <code>{escape(findings.imputer_description)}</code></p>",
        f"<p>{'<br>'.join(map(escape, summarize_findings(findings, leakage)))}</p>",
    ]
    for table in build_tables(findings, max_rows):
        frame = table.frame.rename(columns=lambda header: header.replace("\n", " "))
        html = frame.to_html(index=False, border=0)
        elements.append(f"<p><strong>{table.title}</strong></p>")
        elements.append(html.replace("<tr>", _HIGHLIGHTED_ROW_TAG, table.num_highlighted))
    # In ASCII, a saved file reads the same under any encoding.
    return "\n".join([*elements, "</div>"]).encode("ascii", "xmlcharrefreplace").decode()

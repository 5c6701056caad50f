"""The command's entry point: read the input, impute, write the outputs and print a summary."""

import sys
from argparse import Namespace
from codecs import iterencode
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data

from pyg_fair_impute.cli.arguments import build_parser
from pyg_fair_impute.cli.fairness import find_small_groups, format_groups, impute_with_epsilon
from pyg_fair_impute.cli.numbers import NumberFormat
from pyg_fair_impute.cli.table import NO_GROUP, Table
from pyg_fair_impute.data import get_node_sets
from pyg_fair_impute.data.column_types import read_column_types
from pyg_fair_impute.data.files import write_atomically
from pyg_fair_impute.errors import ConvergenceError
from pyg_fair_impute.metrics import discrimination_risk
from pyg_fair_impute.report.formatting import (
    format_count,
    format_movement,
    format_name,
    format_number,
)
from pyg_fair_impute.report.movement import Movement, compute_movement
from pyg_fair_impute.report.report import AuditReport
from pyg_fair_impute.report.subject import AuditSubject
from pyg_fair_impute.report.summary import describe_movement
from pyg_fair_impute.transforms.tree_propagation import TreePropagation

_MAX_NAME_WIDTH = 40


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with ``arguments``, by default those in ``sys.argv``."""
    parser = build_parser()
    args = parser.parse_args(arguments)
    for option, required_option in ("epsilon", "sens"), ("html", "sens"), ("id", "edges"):
        if getattr(args, option) is not None and not getattr(args, required_option):
            parser.error(f"--{option} requires --{required_option}")
    try:
        summary = _impute_file(args)
    except (OSError, ValueError, ConvergenceError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    encoding = sys.stdout.encoding or "utf-8"
    print(summary.encode(encoding, "backslashreplace").decode(encoding))


def _impute_file(args: Namespace) -> str:
    """Impute the input file, write the outputs, and return the summary."""
    _check_encoding(args.encoding)
    _check_paths(args)
    table = Table.from_arguments(args)
    data = table.build_graph(args)
    imputer = TreePropagation(progress=True, seed=args.seed)
    filled = copy(data)
    subject = movement = None
    if table.groups is None:
        filled.x = imputer(data).x
    else:
        epsilon = "observed" if args.epsilon is None else args.epsilon
        filled.x, subject = impute_with_epsilon(data, imputer, epsilon, table.groups)
        movement = compute_movement(subject, filled.x)
    replacements = _format_filled_cells(table, filled, data.x.isnan().numpy())
    # Neither output replaces an existing file until both are written.
    with ExitStack() as stack:
        text = table.file.iter_output_text(replacements)
        stack.enter_context(write_atomically(args.output, iterencode(text, args.encoding)))
        if subject is not None and args.html:
            html = AuditReport(subject, None, args.seed).to_html()
            stack.enter_context(
                write_atomically(args.html, [b"<!DOCTYPE html>\n", html.encode("ascii")])
            )
    return "\n".join(_iter_summary_lines(table, filled, subject, movement, args))


def _check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding must be a codec name such as cp1252 ({error})") from None


def _check_paths(args: Namespace) -> None:
    """Raise if an output would overwrite an input or the other output, or is not a file path."""
    input_paths = [path for path in (args.table, args.edges) if path]
    output_paths = [path for path in (args.output, args.html) if path]
    for first, second in combinations(input_paths + output_paths, 2):
        both_exist = first.exists() and second.exists()
        is_same_file = first.samefile(second) if both_exist else first == second
        if is_same_file and second in output_paths:
            raise ValueError(f"{second} would overwrite {first}: choose another path")
    for path in output_paths:
        if not path.resolve().parent.is_dir() or (path.exists() and not path.is_file()):
            raise ValueError(f"{path} cannot be written: pass a file path in an existing directory")


def _format_filled_cells(table: Table, filled: Data, missing_mask: np.ndarray) -> np.ndarray:
    """Return the text of each imputed cell, and None elsewhere, in the shape of the file's cells.

    The numeric columns of ``filled.x`` are rounded in place, to the values that are written.
    """
    x = filled.x.numpy()
    replacements = np.full(table.file.cells.shape, None)
    group_index = np.zeros(len(x), int) if table.groups is None else pd.factorize(table.groups)[0]
    column_types = read_column_types(get_node_sets(filled)[0], x.shape[1])
    for feature_index, (column_index, column) in enumerate(table.columns.items()):
        rows = np.flatnonzero(missing_mask[:, feature_index])
        if not len(rows):
            continue
        output_format = column.output_format
        estimates = x[rows, feature_index]
        if isinstance(output_format, NumberFormat):
            x[rows, feature_index] = output_format.round_values(estimates, group_index[rows])
            replacements[rows, column_index] = output_format.format_values(x[rows, feature_index])
        else:
            values = column_types[feature_index].decode_values(estimates, group_index[rows])
            replacements[rows, column_index] = (
                values.dt.strftime(output_format) if output_format else values
            )
    return replacements


def _iter_summary_lines(
    table: Table,
    filled: Data,
    subject: AuditSubject | None,
    movement: Movement | None,
    args: Namespace,
) -> Iterator[str]:
    file = table.file
    names = [format_name(name, _MAX_NAME_WIDTH) for name in file.names]
    summary = pd.DataFrame(
        [
            (names[column_index], column.kind, column.values.isna().sum())
            for column_index, column in table.columns.items()
        ],
        columns=["column", "read as", "filled"],
    )
    filled_cells = format_count(summary["filled"].sum(), "cell")
    rows = format_count(len(file.cells), "row")
    yield f"Filled {filled_cells} in {rows}, and wrote {args.output}."
    if file.header_line > 1:
        yield f"The header was read from line {file.header_line}."
    if subject is not None:
        unit = torch.ones_like(subject.epsilon.limits) * subject.epsilon.unit
        gaps = discrimination_risk(filled, per_feature=True, unknown_group=NO_GROUP)
        for title, values in ("gap", gaps), ("epsilon", subject.epsilon.limits):
            summary[title] = [*map(format_number, (values / unit.where(unit > 0, 1))[0].tolist())]
        summary["epsilon"] = summary["epsilon"].replace("inf", "none")
    if movement is not None:
        moved_fraction, distance, _, deviation_count = movement
        summary["moved by"] = list(map(format_movement, moved_fraction, distance, deviation_count))
    yield f"\n{summary.to_string(index=False)}\n"
    if movement is not None and table.groups is not None:
        yield "The gap between groups is in standard deviations or, for categories, a fraction."
        yield from describe_movement(movement, summary["column"].tolist())
        small_groups = find_small_groups(table.groups)
        if len(small_groups):
            yield f"Check the spelling of {format_groups(small_groups)}: it is a separate group."
    for column_index, (reason, missing_count) in table.skipped_columns.items():
        name = names[column_index] or f"column {column_index + 1}"
        missing_note = (
            f", with {format_count(missing_count, 'missing cell')}" if missing_count else ""
        )
        yield f"Skipped {name}{missing_note}: {reason}."

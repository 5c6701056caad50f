"""Definition and parsing of the command-line options."""

import argparse
from math import inf
from pathlib import Path


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "pyg-fair-impute",
        description="Impute the missing cells of a CSV file, and copy the rest byte for byte.",
    )
    add_argument = parser.add_argument

    def add_list_option(flag: str, help_text: str, metavar: str = "COLUMN") -> None:
        add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=help_text)

    add_argument("table", type=Path, help="the input CSV file, with a header row")
    add_argument("output", type=Path, help="the output CSV file")
    add_list_option("--sens", "the group column, or several for their intersections")
    add_argument(
        "--epsilon",
        type=_parse_epsilon,
        help="the maximum gap between the groups in an imputed column, in standard deviations or, "
        "for categories, as a fraction. The default, 'observed', is the gap among the known cells "
        "plus two standard errors",
    )
    add_list_option("--keep", "columns to copy, and neither impute nor use as predictors")
    add_list_option("--categorical", "columns whose numbers are category codes")
    add_list_option(
        "--missing", "additional missing-value markers: -999, or bmi=0 for one column", "MARKER"
    )
    add_list_option(
        "--not-missing", "default markers that are real values: NA, or country=NA", "MARKER"
    )
    add_argument(
        "--edges", type=Path, help="a CSV file with columns source, target and optionally weight"
    )
    add_argument("--id", metavar="COLUMN", help="the column with the ids that --edges uses")
    add_argument("--html", type=Path, help="write the audit to this file")
    add_argument("--sep", type=_parse_separator, help="the cell separator; by default , ; or tab")
    add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add_argument(
        "--date-order", choices=["dmy", "mdy"], help="how to parse a date such as 01/02/2024"
    )
    add_argument("--encoding", default="utf-8", help="the CSV files' encoding (default: utf-8)")
    add_argument("--seed", type=int, default=0, help="the random seed of the trees (default: 0)")
    return parser


def _parse_epsilon(text: str) -> float | str:
    if text.lower() == "observed":
        return "observed"
    try:
        epsilon = float(text)
        if 0 <= epsilon <= inf:
            return epsilon
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"pass 'observed', or a number such as 0.05 (got {text!r})")


def _parse_separator(text: str) -> str:
    separator = "\t" if text in ("tab", r"\t") else text
    if len(separator) != 1 or separator in '"\r\n':
        raise argparse.ArgumentTypeError(f"pass one character, or 'tab' (got {separator!r})")
    return separator

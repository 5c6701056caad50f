"""Reading the edge list passed to ``--edges``."""

from argparse import Namespace

import numpy as np
import pandas as pd

from pyg_fair_impute.cli.csv_file import CsvFile
from pyg_fair_impute.cli.numbers import find_non_numeric, parse_numbers


def read_edges(node_file: CsvFile, id_candidates: list[int], args: Namespace) -> pd.DataFrame:
    """Return the edges, with their endpoints as row indices of ``node_file``.

    ``id_candidates`` are the indices of the columns of ``node_file`` that may hold the node ids.
    """
    edge_file = CsvFile.from_path(args.edges, args.encoding)
    names = [name.casefold() for name in edge_file.names]
    if len(names) < 2:
        raise ValueError(
            f"{edge_file.path} must have the columns source and target (got {edge_file.names})"
        )
    has_endpoint_names = {"source", "target"} <= set(names)
    endpoint_columns = (
        [names.index("source"), names.index("target")] if has_endpoint_names else [0, 1]
    )
    weight_column = names.index("weight") if "weight" in names else None
    cells = edge_file.cells
    ids = _choose_node_ids(node_file, id_candidates, args.id, cells[:, endpoint_columns])
    if not has_endpoint_names and all(name in ids for name in edge_file.names[:2]):
        # The file has no header: its first line is an edge.
        cells = np.vstack([edge_file.names, cells])
        weight_column = 2 if len(names) == 3 else None
    node_indices = ids.get_indexer(cells[:, endpoint_columns].ravel()).reshape(-1, 2)
    if (node_indices < 0).any():
        row, endpoint = np.argwhere(node_indices < 0)[0]
        raise ValueError(
            f"Line {edge_file.get_line_number(row - len(cells))} of {edge_file.path} has the id "
            f"{cells[row, endpoint_columns[endpoint]]!r}, which is not among {ids.name}: correct "
            "it, or pass the id column to --id"
        )
    edges = pd.DataFrame(node_indices, columns=["source", "target"])
    if weight_column is not None:
        edges["weight"] = _parse_weights(edge_file, cells[:, weight_column], args.decimal)
    return edges


def _choose_node_ids(
    node_file: CsvFile, id_candidates: list[int], id_column: str | None, endpoints: np.ndarray
) -> pd.Index:
    """Return ``id_column``, else the candidate with the most ``endpoints``, else the row indices.

    The name of the result describes it, for error messages.
    """
    if id_column:
        id_candidates = [node_file.find_column(id_column, "--id")]
    candidates = [
        pd.Index(node_file.cells[:, index], name=f"the values of {node_file.names[index]!r}")
        for index in id_candidates
    ]
    if id_column:
        (ids,) = candidates
        if not ids.is_unique:
            duplicate = ids[ids.duplicated()][0]
            raise ValueError(f"The ids in {id_column!r} must be unique (got {duplicate!r} twice)")
        return ids
    candidates = [ids for ids in candidates if ids.is_unique]
    endpoint_ids = pd.Index(endpoints.ravel())
    match_fractions = [endpoint_ids.isin(ids).mean() for ids in candidates]
    best_matches = [
        ids
        for ids, fraction in zip(candidates, match_fractions, strict=True)
        if fraction == max(match_fractions) > 0
    ]
    if not best_matches:
        return pd.Index(map(str, range(len(node_file.cells))), name="the zero-based row indices")
    if any(not ids.equals(best_matches[0]) for ids in best_matches):
        raise ValueError(
            f"The edges' ids could be {best_matches[0].name} or {best_matches[-1].name}: pass --id"
        )
    return best_matches[0]


def _parse_weights(edge_file: CsvFile, cells: np.ndarray, decimal_mark: str | None) -> np.ndarray:
    for mark in decimal_mark or ".,":
        if all(cells) and not find_non_numeric(cells, mark):
            return parse_numbers(cells, mark)
    non_numeric = find_non_numeric(cells, decimal_mark or ".")
    invalid_cell = non_numeric[0] if non_numeric else ""
    line_number = edge_file.get_line_number(int((cells == invalid_cell).argmax()) - len(cells))
    raise ValueError(
        f"The weight in line {line_number} of {edge_file.path} must be a number "
        f"(got {invalid_cell!r})"
    )

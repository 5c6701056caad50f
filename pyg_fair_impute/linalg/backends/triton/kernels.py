"""One iteration of Jacobi-preconditioned conjugate gradients, in three kernel launches.

The grid is partitions of the rows by tiles of columns, so that concurrent programs gather from the
same tile. Each program writes its partial sums to a table, and the next kernel reduces them in a
fixed order, so there are no atomics. No kernel reads a scalar that it also writes. A tile with no
active column is neither read nor written. Masking single columns would prevent vector loads.

The edge list is split into chunks of equal length. ``check_convergence`` sums the chunks that lie
within a hub's row, so that ``update_direction`` never loops over a long row.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets annotations as its own types.

import triton
import triton.language as tl

CHUNK_SIZE = tl.constexpr(64)
# The rows of the float64 table ``scalars``. ``update_solution`` writes ``UPDATED`` and
# ``PREVIOUS_RHO`` for ``check_convergence``.
RHO, ACTIVE, UPDATED, BETA, PREVIOUS_RHO, THRESHOLD, MAX_FACTOR, ENERGY_FACTOR = map(
    tl.constexpr, range(8)
)

# The number of loads in flight for each entry of a tile.
_UNROLL = tl.constexpr(4)
_REDUCTION_BLOCK_SIZE = tl.constexpr(2048)

# Otherwise a value of 1, or a multiple of 16, would compile a separate variant.
compile_kernel = triton.jit(
    do_not_specialize=[
        "row_count",
        "chunk_count",
        "vector_count",
        "partial_count",
        "update_scalars",
    ]
)


@triton.jit
def _reduce_any(flags):
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit
def _get_tile_columns(vector_count, COLUMNS: tl.constexpr, VECTOR_WIDTH: tl.constexpr):
    """Return the matrix width, this tile's column indices, and the mask of those in range.

    The width is passed as a product, so that the compiler can infer the alignment of the rows.
    """
    width = vector_count * VECTOR_WIDTH
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return width, column, column < width


@triton.jit
def _reduce_partials(table, partial_count, width, column, USE_MAX: tl.constexpr):
    """Return each column's sum, or maximum, over the first ``partial_count`` rows of ``table``."""
    result = tl.zeros(
        [_REDUCTION_BLOCK_SIZE // column.shape[0], column.shape[0]], table.dtype.element_ty
    )
    for start in range(0, partial_count, result.shape[0]):
        row = start + tl.arange(0, result.shape[0])[:, None]
        offset = row.to(tl.int64) * width + column[None, :]
        values = tl.load(table + offset, (row < partial_count) & (column < width)[None, :], 0.0)
        result = tl.maximum(result, values) if USE_MAX else result + values
    return (tl.max(result, 0) if USE_MAX else tl.sum(result, 0)).to(tl.float64)


@triton.jit
def _gather_neighbors(col, weight, s, edge, edge_mask, width, column):
    """Return [rows, columns]: for one ``edge`` per row, its weight times the neighbor's ``s``."""
    neighbor = tl.load(col + edge, edge_mask, 0).to(tl.int64)
    mask = edge_mask[:, None] & (column < width)[None, :]
    values = tl.load(s + neighbor[:, None] * width + column[None, :], mask, 0.0)
    if weight is not None:
        values *= tl.load(weight + edge, edge_mask, 0.0)[:, None]
    return values


@triton.jit
def _find_full_chunks(start, stop):
    """Return the first chunk inside a row, and the number of such chunks: 0 for a short row."""
    first_chunk = start // CHUNK_SIZE + (start % CHUNK_SIZE > 0)
    return first_chunk, tl.where(stop - start > 2 * CHUNK_SIZE, stop // CHUNK_SIZE - first_chunk, 0)


@triton.jit
def _compute_diagonal(degree, damping):
    if damping.dtype == tl.uint8:
        return degree[:, None]
    else:  # noqa: RET505  (Triton compiles what follows a return)
        return degree[:, None] / tl.where(damping != 0, damping, 1.0)


@compile_kernel
def update_direction(
    row_order, rowptr, col, weight, degree, damping, s, p, q, chunk_sums, scalars,
    partial_curvature, row_count,
    vector_count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR_WIDTH: tl.constexpr,
):  # fmt: skip
    """Set ``p = s + beta · p``, and ``q = H p / h`` by the same recurrence.

    It writes partial sums of ``pᵀHp``. ``row_order`` puts rows of similar length into one tile.
    """
    width, column, column_mask = _get_tile_columns(vector_count, COLUMNS, VECTOR_WIDTH)
    active = tl.load(scalars + ACTIVE * width + column, column_mask, 0.0) != 0
    if _reduce_any(active):
        dtype = s.dtype.element_ty
        beta = tl.load(scalars + BETA * width + column, active, 0.0).to(dtype)[None, :]
        curvature = tl.zeros([ROWS, COLUMNS], dtype)
        for tile in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
            position = tile + tl.arange(0, ROWS)
            row_mask = position < row_count
            row = tl.load(row_order + position, row_mask, 0)
            start = tl.load(rowptr + row, row_mask, 0)
            stop = tl.load(rowptr + row + 1, row_mask, 0)
            first_chunk, full_count = _find_full_chunks(start, stop)
            # The edges outside the full chunks, and how many of them precede the first chunk.
            remainder_count = stop - start - full_count * CHUNK_SIZE
            head_count = first_chunk * CHUNK_SIZE - start

            total = tl.zeros([ROWS, COLUMNS], dtype)
            for i in range(0, tl.max(remainder_count, 0), _UNROLL):
                for j in tl.static_range(_UNROLL):
                    edge = start + i + j + tl.where(i + j >= head_count, full_count * CHUNK_SIZE, 0)
                    edge_mask = i + j < remainder_count
                    total += _gather_neighbors(col, weight, s, edge, edge_mask, width, column)
            for i in range(0, tl.max(full_count, 0), _UNROLL):
                # Summed in small groups, which reduces the rounding error of a hub's sum.
                subtotal = tl.zeros([ROWS, COLUMNS], dtype)
                for j in tl.static_range(_UNROLL):
                    chunk = (first_chunk + i + j).to(tl.int64)[:, None] * width + column[None, :]
                    chunk_mask = (i + j < full_count)[:, None] & column_mask[None, :]
                    subtotal += tl.load(chunk_sums + chunk, chunk_mask, 0.0)
                total += subtotal

            offset = row[:, None] * width + column[None, :]
            mask = row_mask[:, None] & column_mask[None, :]
            residual = tl.load(s + offset, mask, 0.0)
            tile_damping = tl.load(damping + offset, mask, 0)
            h = _compute_diagonal(tl.load(degree + row, row_mask, 1.0), tile_damping)
            # Before the first iteration, p and q are uninitialized.
            new_p = residual + beta * tl.where(beta != 0, tl.load(p + offset, mask, 0.0), 0.0)
            new_q = residual + beta * tl.where(beta != 0, tl.load(q + offset, mask, 0.0), 0.0)
            new_q -= tl.where(tile_damping != 0, total / h, 0.0)
            tl.store(p + offset, new_p, mask)
            tl.store(q + offset, new_q, mask)
            curvature += new_p * new_q * h
        partial_offset = tl.program_id(0).to(tl.int64) * width + column
        tl.store(partial_curvature + partial_offset, tl.sum(curvature, 0), column_mask)


@compile_kernel
def update_solution(
    degree, damping, y, s, p, q, scalars, partial_curvature, partial_rho, partial_max,
    partial_count, row_count,
    vector_count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR_WIDTH: tl.constexpr,
):  # fmt: skip
    """Add ``alpha · p`` to ``y``, update ``s``, and write partial ``Σ h s²`` and ``max|s|``.

    ``partial_count`` is the number of rows in ``partial_curvature``.
    """
    width, column, column_mask = _get_tile_columns(vector_count, COLUMNS, VECTOR_WIDTH)
    active = tl.load(scalars + ACTIVE * width + column, column_mask, 0.0) != 0
    rho = tl.load(scalars + RHO * width + column, active, 0.0)
    written_count = tl.where(_reduce_any(active), partial_count, 0)
    curvature = _reduce_partials(partial_curvature, written_count, width, column, False)
    # If the curvature is not positive, the matrix is numerically singular in this dtype.
    updated = active & (curvature > 0)
    if tl.program_id(0) == 0:
        tl.store(scalars + UPDATED * width + column, updated.to(tl.float64), column_mask)
        tl.store(scalars + PREVIOUS_RHO * width + column, rho, updated)
    if _reduce_any(updated):
        dtype = s.dtype.element_ty
        alpha = (rho / tl.where(updated, curvature, 1.0)).to(dtype)[None, :]
        new_rho = tl.zeros([ROWS, COLUMNS], dtype)
        max_residual = tl.zeros([ROWS, COLUMNS], dtype)
        for tile in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
            row = (tile + tl.arange(0, ROWS)).to(tl.int64)
            offset = row[:, None] * width + column[None, :]
            mask = (row < row_count)[:, None] & column_mask[None, :]
            alpha_p = tl.where(updated[None, :], alpha * tl.load(p + offset, mask, 0.0), 0.0)
            alpha_q = tl.where(updated[None, :], alpha * tl.load(q + offset, mask, 0.0), 0.0)
            new_y = tl.load(y + offset, mask, 0.0) + alpha_p
            new_s = tl.load(s + offset, mask, 0.0) - alpha_q
            h = _compute_diagonal(
                tl.load(degree + row, row < row_count, 1.0), tl.load(damping + offset, mask, 0)
            )
            tl.store(y + offset, new_y, mask)
            tl.store(s + offset, new_s, mask)
            new_rho += new_s * new_s * h
            max_residual = tl.maximum(max_residual, tl.abs(new_s))
        partial_offset = tl.program_id(0).to(tl.int64) * width + column
        tl.store(partial_rho + partial_offset, tl.sum(new_rho, 0), column_mask)
        tl.store(partial_max + partial_offset, tl.max(max_residual, 0), column_mask)


@compile_kernel
def check_convergence(
    chunk_rows, rowptr, col, weight, s, chunk_sums, scalars, partial_rho, partial_max,
    partial_count, update_scalars, chunk_count,
    vector_count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR_WIDTH: tl.constexpr,
):  # fmt: skip
    """Update the active columns if ``update_scalars``, and sum the hubs' edge chunks.

    The first program updates ``scalars`` from the ``partial_count`` rows that ``update_solution``
    wrote. The others write ``chunk_sums`` for the next ``update_direction``. ``chunk_rows`` holds
    the row in which each chunk begins.
    """
    width, column, column_mask = _get_tile_columns(vector_count, COLUMNS, VECTOR_WIDTH)
    updated = tl.load(scalars + UPDATED * width + column, column_mask, 0.0) != 0
    if tl.program_id(0) == 0:
        if update_scalars != 0:
            written_count = tl.where(_reduce_any(updated), partial_count, 0)
            rho = _reduce_partials(partial_rho, written_count, width, column, False)
            max_residual = _reduce_partials(partial_max, written_count, width, column, True)
            base = scalars + column
            threshold = tl.load(base + THRESHOLD * width, updated, 0.0)
            max_bound = max_residual * tl.load(base + MAX_FACTOR * width, updated, 0.0)
            active = updated & (max_bound > threshold)
            energy_bound = tl.sqrt(rho) * tl.load(base + ENERGY_FACTOR * width, updated, 0.0)
            active &= energy_bound > threshold
            beta = rho / tl.load(base + PREVIOUS_RHO * width, updated, 1.0)
            tl.store(base + ACTIVE * width, active.to(tl.float64), column_mask)
            tl.store(base + BETA * width, beta, updated)
            tl.store(base + RHO * width, rho, updated)
    elif _reduce_any(updated):
        for tile in range(
            (tl.program_id(0) - 1) * ROWS, chunk_count, (tl.num_programs(0) - 1) * ROWS
        ):
            chunk = tile + tl.arange(0, ROWS)
            chunk_mask = chunk < chunk_count
            row = tl.load(chunk_rows + chunk, chunk_mask, 0)
            start = tl.load(rowptr + row, chunk_mask, 0)
            stop = tl.load(rowptr + row + 1, chunk_mask, 0)
            first_chunk, full_count = _find_full_chunks(start, stop)
            is_full = chunk_mask & (chunk < first_chunk + full_count)
            if _reduce_any(is_full):
                total = tl.zeros([ROWS, COLUMNS], s.dtype.element_ty)
                for i in range(0, CHUNK_SIZE, _UNROLL):
                    for j in tl.static_range(_UNROLL):
                        edge = chunk * CHUNK_SIZE + i + j
                        total += _gather_neighbors(col, weight, s, edge, is_full, width, column)
                offset = chunk.to(tl.int64)[:, None] * width + column[None, :]
                tl.store(chunk_sums + offset, total, is_full[:, None] & column_mask[None, :])

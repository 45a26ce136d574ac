"""Triton kernels of ReLU linear attention.

Keys and values reach the queries through a state of (batch, HEADS, DIM + 1, DIM) in fp32. Its last row holds
each key channel's total, `mass_i = Σ relu(k_i)`. Row i holds the mean of the values, weighted by `relu(k_i)`.
A query's output is a weighted sum of those means, with weights `relu(q_i) · mass_i / (relu(q) · mass + eps)`.
Weights lie in [0, 1] and means in the range of the values, so both suit 16-bit tensor cores at any length.

Inputs are (batch, tokens, HEADS, DIM) with unit stride along DIM, and their other strides in units of ALIGN
elements. Outputs are dense but for their token stride. A program takes WIDTH channels, as heads padded to
PAD, so that it reads whole cache lines; its matrices are block diagonal.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

# Not specialized, so that a new batch size or length compiles nothing.
_SIZES = [
    "tokens", "chunks", "chunk_tokens", "out_token", "rows", "chunk_rows", "bounds", "dy_row",
    *(f"{tensor}_{axis}" for tensor in ("q", "k", "v", "dout") for axis in ("batch", "token", "head")),
]  # fmt: skip
# Scales weights up, away from fp16's subnormals, where a rarely active key channel would lose its gradient.
_PRESCALE = tl.constexpr(2.0**15)
_FP16_MAX = tl.constexpr(65504.0)


@triton.jit
def _locate(tokens, chunks, chunk_tokens, HEADS: tl.constexpr, PAD: tl.constexpr, WIDTH: tl.constexpr):
    """This program's batch, chunk among all batches', first token, token count, and its channels."""
    GROUPS: tl.constexpr = (HEADS * PAD + WIDTH - 1) // WIDTH
    chunk = (tl.program_id(0) // GROUPS).to(tl.int64)
    first = chunk % chunks * chunk_tokens
    channel = tl.program_id(0) % GROUPS * WIDTH + tl.arange(0, WIDTH)
    count = tl.minimum(tokens - first, chunk_tokens).to(tl.int32)
    return chunk // chunks, chunk, first, count, channel // PAD, channel % PAD


@triton.jit
def _input(pointer, batch, token, head, lane, batch_stride, token_stride, head_stride, ALIGN: tl.constexpr):
    rows = (batch * batch_stride + token * token_stride) * ALIGN
    return pointer + rows + (head * head_stride * ALIGN + lane)[None, :]


@triton.jit
def _state_places(pointer, index, head, lane, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Pointers and masks: of the block diagonal matrix of means, and of the masses."""
    live = (head < HEADS) & (lane < DIM)
    start = pointer + (index * HEADS + head) * ((DIM + 1) * DIM)
    diagonal = (head[:, None] == head[None, :]) & live[:, None] & live[None, :]
    return (start + lane * DIM)[:, None] + lane[None, :], diagonal, start + DIM * DIM + lane, live


@triton.jit
def _load_state(pointer, index, head, lane, HEADS: tl.constexpr, DIM: tl.constexpr):
    matrix, diagonal, vector, live = _state_places(pointer, index, head, lane, HEADS, DIM)
    return tl.load(matrix, diagonal, 0.0), tl.load(vector, live, 0.0)


@triton.jit
def _relu(x):
    return tl.maximum(x, tl.zeros_like(x), tl.PropagateNan.ALL).to(x.dtype)


@triton.jit
def _reciprocal(x):
    return tl.where(x == 0, 0.0, 1 / tl.where(x == 0, 1.0, x))


@triton.jit
def _by_head(x, PAD: tl.constexpr):
    return x.reshape(x.shape[0], x.shape[1] // PAD, PAD)


@triton.jit
def _split(matrix, dtype: tl.constexpr, PAD: tl.constexpr):
    """`matrix = (high + low) * unit`, with both parts in `dtype`. `unit` is a scale for each head."""
    if dtype == tl.float32:
        return matrix, tl.zeros_like(matrix), tl.full((1, matrix.shape[1] // PAD, 1), 1.0, tl.float32)
    else:
        largest = _by_head(tl.max(tl.abs(matrix), 0, keep_dims=True), PAD)
        unit = tl.maximum(tl.max(largest, 2, keep_dims=True), 1e-30) / _PRESCALE
        matrix = matrix * (1 / unit).broadcast_to(largest.shape).reshape(1, matrix.shape[1])
        high = matrix.to(dtype)
        return high, (matrix - high.to(tl.float32)).to(dtype), unit


@triton.jit
def _times(tile, high, low, PRECISION: tl.constexpr):
    if tile.dtype == tl.float32:
        return tl.dot(tile, high, input_precision=PRECISION)
    else:
        return tl.dot(tile, high, tl.dot(tile, low))


@triton.jit(do_not_specialize=_SIZES)
def state_partials(
    k_ptr, v_ptr, partials_ptr,
    tokens: tl.int64, chunks: tl.int32, chunk_tokens: tl.int32,
    k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAD: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_T: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program reads its chunk of k and v once, and writes their `relu(k)ᵀ v` and `Σ relu(k)`."""
    batch, chunk, first, count, head, lane = _locate(tokens, chunks, chunk_tokens, HEADS, PAD, WIDTH)
    token = tl.arange(0, BLOCK_T)[:, None]
    k_ptr = _input(k_ptr, batch, first + token, head, lane, k_batch, k_token, k_head, ALIGN)
    v_ptr = _input(v_ptr, batch, first + token, head, lane, v_batch, v_token, v_head, ALIGN)
    matrix, diagonal, vector, live = _state_places(partials_ptr, chunk, head, lane, HEADS, DIM)
    sums = tl.zeros((WIDTH, WIDTH), tl.float32)
    mass = tl.zeros((WIDTH, 16), tl.float32)
    ones = tl.full((BLOCK_T, 16), 1.0, tl.float32).to(k_ptr.dtype.element_ty)
    for start in tl.range(0, count, BLOCK_T, num_stages=STAGES):
        inside = (token < count - start) & live[None, :]
        k = _relu(tl.load(k_ptr + start * k_token * ALIGN, inside, 0.0).T)
        v = tl.load(v_ptr + start * v_token * ALIGN, inside, 0.0)
        sums = tl.dot(k, v, sums, input_precision=PRECISION)
        mass = tl.dot(k, ones, mass, input_precision=PRECISION)
    tl.store(matrix, sums, diagonal)
    tl.store(vector, tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, mass, 0.0), 1), live)


@triton.jit
def _store_operands(operands_ptr, units_ptr, index, means, mass, DIM: tl.constexpr):
    """Each 64 channels get 128 × 64 values in 16 bits, which multiply relu(q) along their rows.

    The first 64 rows give the numerators. Then 8 equal rows for each head give its denominator. The scale of
    each goes to `units_ptr`.
    """
    GROUP: tl.constexpr = 64 // DIM
    dtype: tl.constexpr = operands_ptr.dtype.element_ty
    mass_unit = tl.maximum(tl.max(mass), 1e-30) / _PRESCALE
    rounded = (mass / mass_unit).to(dtype)
    # From the rounded masses, so that an output is still a weighted mean of the means.
    sums = means * rounded.to(tl.float32)
    unit = tl.maximum(tl.max(tl.abs(sums)), 1e-30) / _PRESCALE
    tl.store(units_ptr + 2 * index, unit * mass_unit)
    tl.store(units_ptr + 2 * index + 1, mass_unit)
    head = tl.arange(0, GROUP)[:, None, None]
    place = operands_ptr + index // GROUP * (128 * 64) + head * DIM + tl.arange(0, DIM)[None, :, None]
    own = index % GROUP
    tl.store(
        place + (own * DIM + tl.arange(0, DIM)[None, None, :]) * 64, tl.where(head == own, sums / unit, 0.0)
    )
    tl.store(
        place + (64 + own * 8 + tl.arange(0, 8)[None, None, :]) * 64, tl.where(head == own, rounded, 0.0)
    )


@triton.jit(do_not_specialize=_SIZES)
def add_partials(
    partials_ptr, state_ptr, bounds_ptr, operands_ptr, units_ptr, chunks: tl.int32,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAD: tl.constexpr, NORMALIZE: tl.constexpr,
    BLOCK_C: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program adds ROWS rows of one head over the chunks, in a fixed order.

    It can also write their largest magnitude, and if it owns the whole head, `project_and_mix`'s operands.
    """
    BANDS: tl.constexpr = (DIM + ROWS - 1) // ROWS
    SIZE: tl.constexpr = (DIM + 1) * DIM
    index = (tl.program_id(0) // BANDS).to(tl.int64)
    row = tl.program_id(0) % BANDS * ROWS + tl.arange(0, ROWS)[None, :, None]
    lane = tl.arange(0, PAD)[None, None, :]
    chunk = tl.arange(0, BLOCK_C)[:, None, None]
    live = (row < DIM) & (lane < DIM)
    partials_ptr += ((index // HEADS * chunks + chunk) * HEADS + index % HEADS) * SIZE
    sums, mass = tl.zeros((BLOCK_C, ROWS, PAD), tl.float32), tl.zeros((BLOCK_C, ROWS, 1), tl.float32)
    if PDL:
        gdc_wait()
    for start in range(0, chunks, BLOCK_C):
        sums += tl.load(partials_ptr + row * DIM + lane, (start + chunk < chunks) & live, 0.0)
        mass += tl.load(partials_ptr + DIM * DIM + row, (start + chunk < chunks) & (row < DIM), 0.0)
        partials_ptr += BLOCK_C * HEADS * SIZE
    sums, mass = tl.sum(sums, 0, keep_dims=True), tl.sum(mass, 0, keep_dims=True)
    if NORMALIZE:
        sums = tl.div_rn(sums, tl.where(mass == 0, 1.0, mass))
    tl.store(state_ptr + index * SIZE + row * DIM + lane, sums, live)
    tl.store(state_ptr + index * SIZE + DIM * DIM + row, mass, row < DIM)
    if bounds_ptr is not None:
        tl.store(bounds_ptr + tl.program_id(0), tl.max(tl.abs(sums)))
    if operands_ptr is not None:
        _store_operands(operands_ptr, units_ptr, index, sums, mass, DIM)


@triton.jit(do_not_specialize=_SIZES)
def mix(
    q_ptr, state_ptr, out_ptr,
    tokens: tl.int64, chunks: tl.int32, chunk_tokens: tl.int32,
    q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64, out_token: tl.int64, eps: tl.float32,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAD: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_T: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program reads its chunk of q once, and writes it of the output, which may be q itself."""
    batch, _, first, count, head, lane = _locate(tokens, chunks, chunk_tokens, HEADS, PAD, WIDTH)
    token = tl.arange(0, BLOCK_T)[:, None]
    q_ptr = _input(q_ptr, batch, first + token, head, lane, q_batch, q_token, q_head, ALIGN)
    out_ptr += (batch * tokens + first + token) * out_token * ALIGN + (head * DIM + lane)[None, :]
    live = ((head < HEADS) & (lane < DIM))[None, :]
    means, mass = _load_state(state_ptr, batch, head, lane, HEADS, DIM)
    high, low, unit = _split(means * mass[:, None], q_ptr.dtype.element_ty, PAD)
    for start in tl.range(0, count, BLOCK_T, num_stages=STAGES):
        inside = (token < count - start) & live
        q = _relu(tl.load(q_ptr + start * q_token * ALIGN, inside, 0.0))
        total = tl.sum(_by_head(q.to(tl.float32) * mass[None, :], PAD), 2, keep_dims=True)
        out = _by_head(_times(q, high, low, PRECISION), PAD) * (unit * _reciprocal(total + eps))
        tl.store(out_ptr + start * out_token * ALIGN, out.reshape(BLOCK_T, WIDTH), inside)


@triton.jit(do_not_specialize=_SIZES)
def query_gradient(
    q_ptr, dout_ptr, state_ptr, dq_ptr, partials_ptr,
    tokens: tl.int64, chunks: tl.int32, chunk_tokens: tl.int32,
    q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    dout_batch: tl.int64, dout_token: tl.int64, dout_head: tl.int64, out_token: tl.int64, eps: tl.float32,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAD: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_T: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program reads its chunk of q and dout once, and writes it of dq, which may be dout itself.

    It also writes the chunk's part of the state's gradient. For the masses, that is by their logarithm.
    """
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    batch, chunk, first, count, head, lane = _locate(tokens, chunks, chunk_tokens, HEADS, PAD, WIDTH)
    token = tl.arange(0, BLOCK_T)[:, None]
    q_ptr = _input(q_ptr, batch, first + token, head, lane, q_batch, q_token, q_head, ALIGN)
    dout_ptr = _input(dout_ptr, batch, first + token, head, lane, dout_batch, dout_token, dout_head, ALIGN)
    dq_ptr += (batch * tokens + first + token) * out_token * ALIGN + (head * DIM + lane)[None, :]
    live = ((head < HEADS) & (lane < DIM))[None, :]
    means, mass = _load_state(state_ptr, batch, head, lane, HEADS, DIM)
    high, low, unit = _split(means, dtype, PAD)
    dmeans = tl.zeros((WIDTH, WIDTH), tl.float32)
    dmass = tl.zeros((BLOCK_T, WIDTH // PAD, PAD), tl.float32)
    for start in tl.range(0, count, BLOCK_T, num_stages=STAGES):
        inside = (token < count - start) & live
        q = _relu(tl.load(q_ptr + start * q_token * ALIGN, inside, 0.0).to(tl.float32))
        dout = tl.load(dout_ptr + start * dout_token * ALIGN, inside, 0.0)
        # Adding 0 · dweights gives q the product's layout. Otherwise Triton computes q in two layouts.
        dweights = _times(dout, high.T, low.T, PRECISION)
        scores = _by_head(tl.fma(dweights, 0.0, q) * mass[None, :], PAD)
        scale = _reciprocal(tl.sum(scores, 2, keep_dims=True) + eps)
        weights = scores * (scale * _PRESCALE)
        dweights = _by_head(dweights, PAD)
        dweights -= tl.sum(weights * dweights, 2, keep_dims=True) / _PRESCALE
        dmass += weights * dweights
        dq = tl.where(weights == 0, 0.0, dweights * (scale * unit)).reshape(BLOCK_T, WIDTH) * mass[None, :]
        tl.store(dq_ptr + start * out_token * ALIGN, dq, inside)
        weights = weights.reshape(BLOCK_T, WIDTH)
        rounded = weights.to(dtype)
        dmeans = tl.dot(dout.T, rounded, dmeans, input_precision=PRECISION)
        if dtype != tl.float32:
            dmeans = tl.dot(dout.T, (weights - rounded.to(tl.float32)).to(dtype), dmeans)
    matrix, diagonal, vector, channels = _state_places(partials_ptr, chunk, head, lane, HEADS, DIM)
    tl.store(matrix, dmeans.T / _PRESCALE, diagonal)
    tl.store(vector, (tl.sum(dmass, 0, keep_dims=True) * unit).reshape(WIDTH) / _PRESCALE, channels)


@triton.jit(do_not_specialize=_SIZES)
def key_value_gradient(
    k_ptr, v_ptr, state_ptr, dstate_ptr, dk_ptr, dv_ptr,
    tokens: tl.int64, chunks: tl.int32, chunk_tokens: tl.int32,
    k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64, out_token: tl.int64,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAD: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_T: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program reads its chunk of k and v once, and writes it of dk, dv or both."""
    batch, _, first, count, head, lane = _locate(tokens, chunks, chunk_tokens, HEADS, PAD, WIDTH)
    token = tl.arange(0, BLOCK_T)[:, None]
    k_ptr = _input(k_ptr, batch, first + token, head, lane, k_batch, k_token, k_head, ALIGN)
    v_ptr = _input(v_ptr, batch, first + token, head, lane, v_batch, v_token, v_head, ALIGN)
    out = (batch * tokens + first + token) * out_token * ALIGN + (head * DIM + lane)[None, :]
    live = ((head < HEADS) & (lane < DIM))[None, :]
    means, mass = _load_state(state_ptr, batch, head, lane, HEADS, DIM)
    dmeans, dmass = _load_state(dstate_ptr, batch, head, lane, HEADS, DIM)
    high, low, unit = _split(dmeans * _reciprocal(mass)[:, None], k_ptr.dtype.element_ty, PAD)
    unit = unit.broadcast_to(1, WIDTH // PAD, PAD).reshape(1, WIDTH)
    dmass *= _reciprocal(mass)
    # dk depends on v - means. With the same rounded factor in both terms, their common part cancels.
    offset = dmass[None, :] - tl.sum(means * (high.to(tl.float32) + low.to(tl.float32)), 1)[None, :] * unit
    for start in tl.range(0, count, BLOCK_T, num_stages=STAGES):
        inside = (token < count - start) & live
        k = _relu(tl.load(k_ptr + start * k_token * ALIGN, inside, 0.0))
        if dv_ptr is not None:
            tl.store(dv_ptr + out + start * out_token * ALIGN, _times(k, high, low, PRECISION) * unit, inside)
        if dk_ptr is not None:
            v = tl.load(v_ptr + start * v_token * ALIGN, inside, 0.0)
            dk = (_times(v, high.T, low.T, PRECISION) * unit + offset).to(k.dtype)
            tl.store(dk_ptr + out + start * out_token * ALIGN, tl.where(k == 0, 0.0, dk), inside)


@triton.jit
def _locate_columns(rows, chunk_rows, COLUMNS: tl.constexpr):
    """This program's block of 64 columns, its chunk of rows, and where that begins and ends."""
    BLOCKS: tl.constexpr = (COLUMNS + 63) // 64
    chunk = (tl.program_id(0) // BLOCKS).to(tl.int64)
    return tl.program_id(0) % BLOCKS, chunk, chunk * chunk_rows, tl.minimum((chunk + 1) * chunk_rows, rows)


@triton.jit(do_not_specialize=_SIZES)
def clip_overflow(
    y_ptr, weight_ptr, bias_ptr, bounds_ptr, clipped_ptr,
    rows: tl.int64, chunk_rows: tl.int64, bounds: tl.int64,
    COLUMNS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program owns 64 columns of a chunk of the fp16 projection y, and makes its infinities finite.

    No output of the attention exceeds the largest mean. So 64 rows of the weight usually prove that nothing
    overflowed, and y is not read. For each block of columns, `clipped_ptr` gets a flag that says whether y
    was read, and then a bit mask for each row.
    """
    block, chunk, first, last = _locate_columns(rows, chunk_rows, COLUMNS)
    column = block * 64 + tl.arange(0, 64)
    largest = tl.zeros((4096,), tl.float32)
    for start in range(0, bounds, 4096):
        entry = start + tl.arange(0, 4096)
        largest = tl.maximum(largest, tl.load(bounds_ptr + entry, entry < bounds, 0.0))
    gain = tl.zeros((64,), tl.float32)
    for start in tl.range(0, COLUMNS, BLOCK_K, loop_unroll_factor=2):
        depth = start + tl.arange(0, BLOCK_K)[None, :]
        inside = (column[:, None] < COLUMNS) & (depth < COLUMNS)
        weight = tl.load(weight_ptr + column[:, None].to(tl.int64) * COLUMNS + depth, inside, 0.0)
        gain += tl.sum(tl.abs(weight.to(tl.float32)), 1)
    bound = gain * tl.max(largest)
    if bias_ptr is not None:
        bound += tl.abs(tl.load(bias_ptr + column, column < COLUMNS, 0.0).to(tl.float32))
    may_overflow = tl.max(tl.where(bound < 0.99 * _FP16_MAX, 0, 1))  # the margin covers roundings
    if clipped_ptr is not None:
        clipped_ptr += block * (rows + 1)
        tl.store(clipped_ptr, may_overflow, chunk == 0)
    if may_overflow:
        for top in range(first, last, BLOCK_R):
            row = top + tl.arange(0, BLOCK_R)
            place = y_ptr + row[:, None] * COLUMNS + column[None, :]
            within = (row[:, None] < last) & (column[None, :] < COLUMNS)
            y = tl.load(place, within, 0.0).to(tl.float32)
            over = tl.abs(y) > _FP16_MAX
            if tl.max(over.to(tl.int32)):
                tl.store(place, tl.where(over, tl.where(y < 0, -_FP16_MAX, _FP16_MAX), y), within)
            if clipped_ptr is not None:
                bits = over.to(tl.int64) << tl.arange(0, 64)[None, :].to(tl.int64)
                tl.store(clipped_ptr + 1 + row, tl.sum(bits, 1), row < last)


@triton.jit(do_not_specialize=_SIZES)
def column_sums(
    dy_ptr, clipped_ptr, masked_ptr, partials_ptr,
    rows: tl.int64, chunk_rows: tl.int64, dy_row: tl.int64,
    COLUMNS: tl.constexpr, ALIGN: tl.constexpr, BLOCK_R: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One program reads 64 columns of a chunk of dy once, and writes their sums.

    With the masks of `clip_overflow`, it first zeroes what was clipped, and writes that copy too.
    """
    block, chunk, first, last = _locate_columns(rows, chunk_rows, COLUMNS)
    lane = tl.arange(0, 64)[None, :]
    column = block * 64 + lane
    if clipped_ptr is not None:
        clipped_ptr += block * (rows + 1)
        any_clipped = tl.load(clipped_ptr) != 0
    total = tl.zeros((BLOCK_R, 64), tl.float32)
    for top in tl.range(first, last, BLOCK_R, num_stages=STAGES):
        row = top + tl.arange(0, BLOCK_R)[:, None]
        inside = (row < last) & (column < COLUMNS)
        dy = tl.load(dy_ptr + row * dy_row * ALIGN + column, inside, 0.0)
        if clipped_ptr is not None:
            if any_clipped:
                bits = tl.load(clipped_ptr + 1 + row, row < last, 0)
                dy = tl.where((bits >> lane.to(tl.int64)) & 1 != 0, 0.0, dy).to(dy.dtype)
            tl.store(masked_ptr + row * COLUMNS + column, dy, inside)
        total += dy.to(tl.float32)
    tl.store(partials_ptr + chunk * COLUMNS + column, tl.sum(total, 0, keep_dims=True), column < COLUMNS)

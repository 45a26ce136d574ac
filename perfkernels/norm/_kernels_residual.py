"""Triton kernels of the pass between two matmuls of a block, and of RMSNorm.

    total = x + gate * branch
    y = normalize(total) * gain + shift

Any part may be absent. Matrices are contiguous, and each sample has `tokens` rows of them. A vector's stride
leads from one sample's values to the next's, and is 0 if they share them. With MODULATE the gain is 1 + what
`gain_ptr` holds. Codes are those of the rotated row, whose width is a multiple of the rotation's block.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.rotation import rotate_chunks
from perfkernels._device.rows import add_chunks, chunks_absmax, store_chunks, store_codes, zero_chunks


@triton.jit
def _load(row_ptr, DIM: tl.constexpr, CHUNK: tl.constexpr, PER_THREAD: tl.constexpr):
    chunks = ()
    for start in tl.static_range(0, DIM, CHUNK):
        # The hint keeps every dtype in one layout, so that nothing passes through shared memory.
        columns = tl.max_contiguous(start + tl.arange(0, CHUNK), PER_THREAD)
        chunks += (tl.load(row_ptr + columns, columns < DIM, 0.0).to(tl.float32),)
    return chunks


@triton.jit
def _multiply(left, right):
    products = ()
    for index in tl.static_range(len(left)):
        products += (left[index] * right[index],)
    return products


@triton.jit
def _affine(chunks, factor, offset):
    results = ()
    for index in tl.static_range(len(chunks)):
        results += ((chunks[index] + offset) * factor,)
    return results


@triton.jit
def _mean(chunks, DIM: tl.constexpr):
    total = chunks[0]
    for index in tl.static_range(1, len(chunks)):
        total += chunks[index]
    return tl.sum(total, 0) / DIM


@triton.jit
def _center(chunks, mean, DIM: tl.constexpr):
    CHUNK: tl.constexpr = chunks[0].shape[0]
    centered = ()
    for index in tl.static_range(len(chunks)):
        centered += (tl.where(tl.arange(0, CHUNK) + index * CHUNK < DIM, chunks[index] - mean, 0.0),)
    return centered


@triton.jit
def _quantize(codes_ptr, state_ptr, row, chunks, factors, DIM: tl.constexpr, PER_THREAD: tl.constexpr):
    rotated = rotate_chunks(chunks, factors)
    absmax = chunks_absmax(rotated)
    store_codes(codes_ptr + row * DIM, rotated, absmax, DIM, PER_THREAD)
    tl.store(state_ptr + row, absmax)


@triton.jit(do_not_specialize=["tokens"])
def add_norm_forward(
    x_ptr, branch_ptr, gate_ptr, gain_ptr, shift_ptr, smoothing_ptr,
    total_ptr, y_ptr, copy_ptr, codes_ptr, state_ptr, stats_ptr, tokens: tl.int32, eps,
    NORM: tl.constexpr, MODULATE: tl.constexpr, GATE_STRIDE: tl.constexpr, GAIN_STRIDE: tl.constexpr,
    SHIFT_STRIDE: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, PER_THREAD: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One program owns one row. It reads x and the branch once, and writes each output that it is given.

    `copy_ptr` takes y in a second dtype.
    """
    if PDL:
        gdc_wait()
    row, sample = tl.program_id(0).to(tl.int64), (tl.program_id(0) // tokens).to(tl.int64)
    y = _load(x_ptr + row * DIM, DIM, CHUNK, PER_THREAD)
    if branch_ptr is not None:
        branch = _load(branch_ptr + row * DIM, DIM, CHUNK, PER_THREAD)
        if gate_ptr is not None:
            branch = _multiply(branch, _load(gate_ptr + sample * GATE_STRIDE, DIM, CHUNK, PER_THREAD))
        y = add_chunks(y, branch)
    if total_ptr is not None:
        store_chunks(total_ptr + row * DIM, y, DIM, PER_THREAD)
    if NORM != "none":
        mean = 0.0
        if NORM == "layer":
            mean = _mean(y, DIM)
            y = _center(y, mean, DIM)
        rstd = tl.rsqrt(_mean(_multiply(y, y), DIM) + eps)
        tl.store(stats_ptr + 2 * row, mean)
        tl.store(stats_ptr + 2 * row + 1, rstd)
        y = _affine(y, rstd, 0.0)
    if gain_ptr is not None:
        gain = _load(gain_ptr + sample * GAIN_STRIDE, DIM, CHUNK, PER_THREAD)
        y = _multiply(y, _affine(gain, 1.0, 1.0) if MODULATE else gain)
    if shift_ptr is not None:
        y = add_chunks(y, _load(shift_ptr + sample * SHIFT_STRIDE, DIM, CHUNK, PER_THREAD))
    if y_ptr is not None:
        store_chunks(y_ptr + row * DIM, y, DIM, PER_THREAD)
    if copy_ptr is not None:
        store_chunks(copy_ptr + row * DIM, y, DIM, PER_THREAD)
    if codes_ptr is not None:
        _quantize(codes_ptr, state_ptr, row, y, _load(smoothing_ptr, DIM, CHUNK, PER_THREAD), DIM, PER_THREAD)


@triton.jit(do_not_specialize=["tokens", "samples"])
def add_norm_backward(
    dy_ptr, dskip_ptr, total_ptr, stats_ptr, branch_ptr, gate_ptr, gain_ptr, smoothing_ptr,
    dx_ptr, dbranch_ptr, codes_ptr, state_ptr, partials_ptr, tokens: tl.int32, samples: tl.int32,
    NORM: tl.constexpr, MODULATE: tl.constexpr, POST: tl.constexpr, SUMS: tl.constexpr,
    SUM_COUNT: tl.constexpr, GATE_STRIDE: tl.constexpr, GAIN_STRIDE: tl.constexpr,
    DIM: tl.constexpr, CHUNK: tl.constexpr, PER_THREAD: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns every n-th row of one sample. It reads each input once, and writes each output.

    `dskip` is a second gradient: of y with POST, and otherwise of the total. The sums over tokens stay in
    registers, and end as one fp32 row each. The bits of SUMS ask for dgain, dshift, dgate and dbias.
    """
    if PDL:
        gdc_wait()
    part, sample = tl.program_id(0) // samples, (tl.program_id(0) % samples).to(tl.int64)
    if gain_ptr is not None:
        gain = _load(gain_ptr + sample * GAIN_STRIDE, DIM, CHUNK, PER_THREAD)
        if MODULATE:
            gain = _affine(gain, 1.0, 1.0)
    if gate_ptr is not None:
        gate = _load(gate_ptr + sample * GATE_STRIDE, DIM, CHUNK, PER_THREAD)
    if codes_ptr is not None:
        factors = _load(smoothing_ptr, DIM, CHUNK, PER_THREAD)
    dgain, dshift = zero_chunks(DIM, CHUNK), zero_chunks(DIM, CHUNK)
    dgate, dbias = zero_chunks(DIM, CHUNK), zero_chunks(DIM, CHUNK)

    for token in tl.range(part, tokens, tl.num_programs(0) // samples, num_stages=STAGES):
        row = sample * tokens + token
        gradient = _load(dy_ptr + row * DIM, DIM, CHUNK, PER_THREAD)
        if dskip_ptr is not None:
            dskip = _load(dskip_ptr + row * DIM, DIM, CHUNK, PER_THREAD)
            if POST:
                gradient = add_chunks(gradient, dskip)
        if SUMS & 4:
            branch = _load(branch_ptr + row * DIM, DIM, CHUNK, PER_THREAD)
        if NORM != "none":
            mean, rstd = tl.load(stats_ptr + 2 * row), tl.load(stats_ptr + 2 * row + 1)
            normalized = _affine(_load(total_ptr + row * DIM, DIM, CHUNK, PER_THREAD), rstd, -mean)
            if SUMS & 1:
                dgain = add_chunks(dgain, _multiply(gradient, normalized))
            if SUMS & 2:
                dshift = add_chunks(dshift, gradient)
            if gain_ptr is not None:
                gradient = _multiply(gradient, gain)
            slope = _mean(_multiply(gradient, normalized), DIM)
            offset = _mean(gradient, DIM) if NORM == "layer" else 0.0
            gradient = _affine(add_chunks(gradient, _affine(normalized, -slope, 0.0)), rstd, -offset)
        if dskip_ptr is not None and not POST:
            gradient = add_chunks(gradient, dskip)
        if dx_ptr is not None:
            store_chunks(dx_ptr + row * DIM, gradient, DIM, PER_THREAD)
        if SUMS & 4:
            dgate = add_chunks(dgate, _multiply(gradient, branch))
        if gate_ptr is not None:
            gradient = _multiply(gradient, gate)
        if SUMS & 8:
            dbias = add_chunks(dbias, gradient)
        if dbranch_ptr is not None:
            store_chunks(dbranch_ptr + row * DIM, gradient, DIM, PER_THREAD)
        if codes_ptr is not None:
            _quantize(codes_ptr, state_ptr, row, gradient, factors, DIM, PER_THREAD)

    sums = (dgain, dshift, dgate, dbias)
    place = tl.program_id(0).to(tl.int64) * SUM_COUNT * DIM
    for index in tl.static_range(4):
        if (SUMS >> index) & 1:
            store_chunks(partials_ptr + place, sums[index], DIM, PER_THREAD)
            place += DIM


@triton.jit
def _block(row_ptr, columns, DIM: tl.constexpr):
    if row_ptr is None:
        return 1.0
    else:
        return tl.load(row_ptr + columns, columns < DIM, 0.0).to(tl.float32)


@triton.jit
def wide_rms_forward(x_ptr, weight_ptr, y_ptr, stats_ptr, eps, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """One program owns one row that does not fit its registers. It reads the row twice, and writes y."""
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, DIM, BLOCK):
        x = _block(x_ptr + row * DIM, start + tl.arange(0, BLOCK), DIM)
        squares += x * x
    rstd = tl.rsqrt(tl.sum(squares) / DIM + eps)
    tl.store(stats_ptr + 2 * row, 0.0)
    tl.store(stats_ptr + 2 * row + 1, rstd)
    for start in range(0, DIM, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        y = _block(x_ptr + row * DIM, columns, DIM) * rstd * _block(weight_ptr, columns, DIM)
        tl.store(y_ptr + row * DIM + columns, y, columns < DIM)


@triton.jit(do_not_specialize=["rows"])
def wide_rms_backward(
    dy_ptr, x_ptr, weight_ptr, stats_ptr, dx_ptr, partials_ptr, rows: tl.int32,
    DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program owns every n-th row. It reads x and dy twice, writes dx, and adds to its zeroed sums."""
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        rstd = tl.load(stats_ptr + 2 * row + 1)
        products = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, DIM, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            scaled = _block(dy_ptr + row * DIM, columns, DIM) * _block(weight_ptr, columns, DIM)
            products += scaled * _block(x_ptr + row * DIM, columns, DIM)
        slope = tl.sum(products) * rstd / DIM
        tl.debug_barrier()  # another thread may have stored the sums that this one loads
        for start in range(0, DIM, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            dy = _block(dy_ptr + row * DIM, columns, DIM)
            normalized = _block(x_ptr + row * DIM, columns, DIM) * rstd
            dx = (dy * _block(weight_ptr, columns, DIM) - normalized * slope) * rstd
            tl.store(dx_ptr + row * DIM + columns, dx, columns < DIM)
            if partials_ptr is not None:
                sums_ptr = partials_ptr + tl.program_id(0).to(tl.int64) * DIM
                tl.store(sums_ptr + columns, _block(sums_ptr, columns, DIM) + dy * normalized, columns < DIM)

"""The column-wise quantizer for Hopper, in Gluon, which reads its input once.

A tile waits in shared memory, where an SM has room for more of them than in its registers. It is read back
with 8 consecutive rows to a thread, so that transposing the codes only renames registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.codes import exact_codes, magnitude_bits
from perfkernels._device.hopper import barrier, copy_to_shared

BAND_ROWS = gl.constexpr(128)  # rows that four warps hold at once
THREAD_ROWS = gl.constexpr(8)  # consecutive rows of one thread
_FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def _register_layout(columns, down_first):
    """A thread has THREAD_ROWS rows of 16 bytes, and half a warp has all of a band's rows."""
    own = columns // 8
    down, across = [[1, 0], [2, 0], [4, 0]], [[0, 1 << bit] for bit in range(own.bit_length() - 1)]
    lanes, warps = [[8, 0], [16, 0], [32, 0], [64, 0], [0, own]], [[0, 2 * own], [0, 4 * own]]
    registers = down + across if down_first else across + down
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [128, columns])


@gluon.constexpr_function
def _max_magnitude_asm(dtype):
    kind = {"fp16": "f16x2", "bf16": "bf16x2", "fp32": "f32"}[dtype.name]
    return f"max.NaN.xorsign.abs.{kind} $0, $1, $2;"


@gluon.jit
def _max_magnitude(a, b):
    """The larger magnitude, with any sign, for two 16-bit values at once. A NaN wins."""
    PACK: gl.constexpr = 32 // a.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise(_max_magnitude_asm(a.dtype), "=r,r,r", [a, b], a.dtype, True, PACK)


@gluon.jit
def _max_over_rows(x, ROWS: gl.constexpr):
    """`_max_magnitude` over every ROWS consecutive rows."""
    if ROWS == 1:
        return x
    else:
        even, odd = x.reshape([x.shape[0] // 2, 2, x.shape[1]]).permute(0, 2, 1).split()
        return _max_over_rows(_max_magnitude(even, odd), ROWS // 2)


@gluon.jit
def _grid(top, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    row = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return row, gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _update_absmax(state_ptr, x, columns):
    bits = gl.convert_layout(gl.max(magnitude_bits(x), 0), _FLAT)
    column = gl.arange(0, x.shape[1], _FLAT)
    gl.atomic_max(state_ptr + column, bits, column < columns, "relaxed")


@gluon.jit(do_not_specialize=["row_units", "width_units", "stride", "ahead"])
def quantize_columns(
    x_ptr, state_ptr, codes_ptr, row_units: gl.int32, width_units: gl.int64, stride: gl.int64,
    ahead: gl.int32, ALIGN: gl.constexpr, ROW_ALIGN: gl.constexpr, MOST_POLLS: gl.constexpr,
    COUNTER_STRIDE: gl.constexpr, PDL: gl.constexpr, BLOCK_R: gl.constexpr, BLOCK_D: gl.constexpr,
):  # fmt: skip
    """One program owns one tile, 128 bytes wide: it reads it of x once, and writes it of the codes.

    In between, it updates its columns' absmax in the zeroed state, and waits for the other programs of that
    strip of columns. They count their arrivals in a counter for each strip, stored after the state. Nothing
    guarantees that they are running, so after MOST_POLLS it reads the whole strip itself. While it waits, it
    prefetches a tile that lies `ahead` strips to the right.
    """
    BANDS: gl.constexpr = BLOCK_R // BAND_ROWS
    CACHE_LINES: gl.constexpr = gl.BlockedLayout([1, BLOCK_D // 8], [4, 8], [4, 1], [1, 0])
    IN_REGISTERS: gl.constexpr = _register_layout(BLOCK_D, False)
    TRANSPOSED: gl.constexpr = _register_layout(BLOCK_D, True)
    SWIZZLE: gl.constexpr = gl.SwizzledSharedLayout(BLOCK_D // 8, THREAD_ROWS, 8, [1, 0])
    rows, width, stride = row_units * ROW_ALIGN, width_units * ALIGN, stride * ALIGN
    down = gl.cdiv(rows, BLOCK_R)
    strip = gl.program_id(0) // down
    top, left = (gl.program_id(0) - strip * down) * BLOCK_R, strip.to(gl.int64) * BLOCK_D
    state_ptr = state_ptr.to(gl.pointer_type(gl.int32))
    counter_ptr = state_ptr + width + strip.to(gl.int64) * COUNTER_STRIDE
    # From here on, columns count from the strip's first, and fit 32 bits.
    x_ptr, state_ptr, codes_ptr = x_ptr + left, state_ptr + left, codes_ptr + left * rows
    columns = gl.minimum(width_units - left // ALIGN, BLOCK_D // ALIGN).to(gl.int32) * ALIGN
    tile = gl.allocate_shared_memory(x_ptr.dtype.element_ty, [BANDS, BAND_ROWS, BLOCK_D], SWIZZLE)
    if PDL:
        gdc_wait()

    for band in gl.static_range(BANDS):
        row, column = _grid(top + band * BAND_ROWS, BAND_ROWS, BLOCK_D, CACHE_LINES)
        inside = (row < rows) & (column < columns)  # the rest is filled with zeros
        copy_to_shared(tile.index(band), x_ptr + row * stride + column, inside)
    async_copy.commit_group()
    async_copy.wait_group(0)
    barrier()
    largest = _max_over_rows(tile.index(0).load(IN_REGISTERS), THREAD_ROWS)
    for band in gl.static_range(1, BANDS):
        largest = _max_magnitude(largest, _max_over_rows(tile.index(band).load(IN_REGISTERS), THREAD_ROWS))
    _update_absmax(state_ptr, largest, columns)
    barrier()  # one thread then reports the whole program's arrival
    arrived, polls = gl.atomic_add(counter_ptr, 1, sem="acq_rel") + 1, 0

    if left + (ahead + 1) * BLOCK_D <= width:
        lines = x_ptr + gl.minimum(top + gl.arange(0, BLOCK_R, _FLAT), rows - 1) * stride + ahead * BLOCK_D
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], gl.int32, False, 1)
    while (arrived < down) & (polls < MOST_POLLS):
        arrived, polls = gl.atomic_add(counter_ptr, 0, sem="acquire"), polls + 1
    if arrived < down:
        found = gl.zeros([16, BLOCK_D], x_ptr.dtype.element_ty, CACHE_LINES)
        for first in range(0, rows, 16):
            near, across = _grid(first, 16, BLOCK_D, CACHE_LINES)
            other = gl.load(x_ptr + near * stride + across, (near < rows) & (across < columns), 0.0)
            found = _max_magnitude(found, other)
        _update_absmax(state_ptr, found, columns)
        barrier()

    own = gl.arange(0, BLOCK_D, gl.SliceLayout(0, IN_REGISTERS))[None, :]
    absmax = gl.load(state_ptr + own, own < columns, 0, cache_modifier=".cg").to(gl.float32, bitcast=True)
    for part in range(BANDS):  # not unrolled, which saves registers
        codes = gl.convert_layout(exact_codes(tile.index(part).load(IN_REGISTERS), absmax), TRANSPOSED)
        row_out, column_out = _grid(top + part * BAND_ROWS, BAND_ROWS, BLOCK_D, TRANSPOSED)
        gl.store(codes_ptr + (column_out * rows + row_out), codes, (row_out < rows) & (column_out < columns))

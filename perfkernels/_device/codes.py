"""Int8 codes: `round(127 · x / absmax)`."""

import triton
import triton.language as tl


@triton.jit
def magnitude_bits(x):
    """|x| as integers that sort as it does, with NaN above infinity. A float maximum would drop the NaN."""
    return tl.abs(x.to(tl.float32)).to(tl.int32, bitcast=True)


@triton.jit
def row_absmax(x):
    return tl.max(magnitude_bits(x), len(x.shape) - 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def exact_codes(x, absmax):
    """Rounds half to even as the reference does, without a division for each element."""
    value = x.to(tl.float32)
    if x.dtype != tl.float16:
        boost = tl.where(absmax < 1e-30, 2.0**64, 1.0)  # or 127 / absmax would overflow
        value, absmax = value * boost, absmax * boost
    quotient = value * tl.div_rn(127.0, tl.where(absmax == 0, 1.0, absmax))
    # That is up to 2 ulp off, which would break a tie the wrong way. A quotient of 16-bit numbers is a tie
    # or at least 32 ulp from one, so rounding off its last 3 bits puts that right.
    quotient = ((quotient.to(tl.int32, bitcast=True) + 4) & -8).to(tl.float32, bitcast=True)
    return _round_to_int8(quotient)


@triton.jit
def fast_codes(value, absmax):
    """For computed fp32 values, whose ties do not matter. Rows under 1e-36 lose digits."""
    return _round_to_int8(value * (127.0 / tl.maximum(absmax, 1e-36)))


@triton.jit
def _round_to_int8(x):
    # Adding 1.5 · 2^23 rounds to even and leaves the integer in the low byte; a NaN leaves 0.
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)

"""Products and sums of tiles, at a chosen precision."""

import triton
import triton.language as tl

# The operands of a product. Its sum is always in the weights' type, float32 or float64.
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
EXACT, TF32, BF16, FP16 = map(tl.constexpr, range(len(PRECISIONS)))
# Triton reads TRITON_INTERPRET when a kernel is defined.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def source_key(*functions: triton.JITFunction) -> str:
    """Triton's disk cache knows a constexpr record by its repr. This makes that change with the functions inside it."""
    return "" if INTERPRETED else "".join(function.cache_key[:16] for function in functions)


@triton.jit
def inverse(x: tl.tensor) -> tl.tensor:
    """1 / x, for x from 1e-37 to 1e37. In fp32 this is one instruction, good to 1 ulp, where a division takes six."""
    if INTERPRETED or x.dtype == tl.float64:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Unlike tl.exp, this spends no instructions on results below 1e-38."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def clip(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    """To +-most. A NaN stays."""
    return tl.where(x > most, most, tl.where(x < -most, -most, x))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return inverse(1 + exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    q = exp(-2 * size)
    h = (1 - q) * inverse(1 + q)
    # Near 0, 1 - q has lost most of its digits, and the series is exact to rounding.
    SMALL: tl.constexpr = 1e-4 if x.dtype == tl.float64 else 0.02
    return tl.where(size < SMALL, x - x * x * x * (1 / 3), tl.where(x < 0, -h, h))


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores cut off an operand's last 13 bits, and that bias towards 0 would compound along a recurrence."""
    if INTERPRETED:
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        result = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:
        bits = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.int32, True, 1)
        result = bits.to(tl.float32, bitcast=True)
    return result


@triton.jit
def product(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """a @ b + total. `a` has the weights' type."""
    if PRECISION == BF16:
        result = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    elif PRECISION == FP16:
        result = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    elif PRECISION == TF32:
        result = tl.dot(round_to_tf32(a), round_to_tf32(b.to(a.dtype)), total, input_precision="tf32")
    else:
        result = tl.dot(a, b, total, input_precision="ieee", out_dtype=a.dtype)
    return result


@triton.jit
def contract(
    total: tl.tensor,
    a: tl.tensor,
    a_mask: tl.tensor,
    a_stride: tl.tensor,
    b: tl.tensor,
    b_mask: tl.tensor,
    INNER: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """total[i, j] + the sum over k < INNER of a[i][k * a_stride] * b[j][k], for vectors of pointers a and b."""
    for start in range(0, INNER, CHUNK):
        k = (start + tl.arange(0, CHUNK)).to(tl.int64)
        left = tl.load(a[:, None] + k[None, :] * a_stride, a_mask[:, None] & (k < INNER)[None, :], 0.0)
        right = tl.load(b[None, :] + k[:, None], b_mask[None, :] & (k < INNER)[:, None], 0.0)
        total = product(left, right, PRECISION, total)
    return total


@triton.jit
def row_sums(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Two tiles' sums over their rows, in one exchange between warps."""
    return tl.split(tl.sum(tl.join(a, b), 1))


@triton.jit
def whole_sums(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Two tiles' sums over everything."""
    return tl.split(tl.sum(tl.sum(tl.join(a, b), 1), 0))


@triton.jit
def select(condition: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    blocks: tl.tuple = ()
    for index in tl.static_range(len(a)):
        blocks += (tl.where(condition, a[index], b[index]),)
    return blocks


@triton.jit
def span(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices of one tile along an axis."""
    return index * SIZE + tl.arange(0, SIZE)


@triton.jit
def next_axis(index: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Splits a position on the one-dimensional grid into its fastest axis, of COUNT, and the rest."""
    return index % COUNT, index // COUNT

"""RMSNorm, the rotary embedding and SwiGLU for GPUs. Each is one pass over memory, in fp32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from triton.language import constexpr, tensor

_NUMBERS_PER_PROGRAM = 4096
# Each sums its own rows' share of a norm's weight gradient, which needs no atomic additions.
_SUMMING_PROGRAMS = 1024


def in_memory(given: Tensor) -> Tensor:
    """Triton takes a bare address, which the result of a collective under way does not have."""
    return (given.wait() if isinstance(given, AsyncCollectiveTensor) else given).contiguous()


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Under autocast, in the dtype that the matmuls after it would each cast it to."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    output: Tensor = _RmsNorm.apply(x, weight, epsilon, dtype)  # type: ignore[no-untyped-call]
    return output


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x := in_memory(x), weight := in_memory(weight))
        ctx.epsilon, output = epsilon, torch.empty_like(x, dtype=dtype)
        tiles, sizes = _tiles(x)
        _norm[(tiles,)](x, weight, output, epsilon, *sizes, num_warps=8)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight = ctx.saved_tensors
        tiles, sizes = _tiles(x)
        for_x = torch.empty_like(x)
        sums = x.new_empty(min(tiles, _SUMMING_PROGRAMS), len(weight), dtype=torch.float32)
        tensors = x, weight, in_memory(gradient), for_x, sums
        _norm_backward[(len(sums),)](*tensors, ctx.epsilon, *sizes, num_warps=8)
        return for_x, sums.sum(0).to(weight.dtype), None, None


def _tiles(x: Tensor) -> tuple[int, tuple[int, int, int, int]]:
    """How many cover its rows; and the rows and columns of all, then of one."""
    rows, width = x.numel() // x.shape[-1], int(x.shape[-1])
    columns = _power_of_two(width)
    height = max(1, _NUMBERS_PER_PROGRAM // columns)
    return -(-rows // height), (rows, width, height, columns)


def _power_of_two(least: int) -> int:
    return 1 << (int(least) - 1).bit_length()


@triton.jit
def _tile(
    x: tensor,
    number: tensor,
    epsilon: tensor,
    rows: tensor,
    WIDTH: constexpr,
    HEIGHT: constexpr,
    COLUMNS: constexpr,
) -> Any:
    row, column = number * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, COLUMNS)[None, :]
    places, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + places, inside, 0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon).to(tl.float32)[:, None]
    return places, inside, values * factor, factor


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tensor,
    weight: tensor,
    output: tensor,
    epsilon: tensor,
    rows: tensor,
    WIDTH: constexpr,
    HEIGHT: constexpr,
    COLUMNS: constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    scale = tl.load(weight + column, column < WIDTH, 0).to(tl.float32)[None, :]
    places, inside, unit, _ = _tile(x, tl.program_id(0), epsilon, rows, WIDTH, HEIGHT, COLUMNS)
    tl.store(output + places, unit * scale, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    x: tensor,
    weight: tensor,
    gradient: tensor,
    for_x: tensor,
    sums: tensor,
    epsilon: tensor,
    rows: tensor,
    WIDTH: constexpr,
    HEIGHT: constexpr,
    COLUMNS: constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    scale = tl.load(weight + column, column < WIDTH, 0).to(tl.float32)[None, :]
    total = tl.zeros((HEIGHT, COLUMNS), tl.float32)
    for number in range(tl.program_id(0), tl.cdiv(rows, HEIGHT), tl.num_programs(0)):
        places, inside, unit, factor = _tile(x, number, epsilon, rows, WIDTH, HEIGHT, COLUMNS)
        given = tl.load(gradient + places, inside, 0).to(tl.float32)
        along = tl.sum(given * scale * unit, 1)[:, None] / WIDTH
        tl.store(for_x + places, (given * scale - along * unit) * factor, inside)
        total += tl.where(inside, given * unit, 0)
    tl.store(sums + tl.program_id(0) * WIDTH + column, tl.sum(total, 0), column < WIDTH)


def rope(x_BLNH: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    output: Tensor = _Rope.apply(x_BLNH, cos.flatten(0, -2), sin.flatten(0, -2))  # type: ignore[no-untyped-call]
    return output


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_BLNH: Tensor, cos_TH: Tensor, sin_TH: Tensor) -> Tensor:
        ctx.save_for_backward(cos_TH, sin_TH)
        return _turned(x_BLNH, cos_TH, sin_TH, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos_TH, sin_TH = ctx.saved_tensors
        return _turned(gradient, cos_TH, sin_TH, -1), None, None


def _turned(x_BLNH: Tensor, cos_TH: Tensor, sin_TH: Tensor, direction: int) -> Tensor:
    x_BLNH = in_memory(x_BLNH)
    output, heads, half = torch.empty_like(x_BLNH), int(x_BLNH.shape[2]), int(x_BLNH.shape[3]) // 2
    tables = cos_TH, cos_TH.stride(0), sin_TH, sin_TH.stride(0)
    sizes = heads, half, _power_of_two(heads), _power_of_two(half)
    _turn[(len(cos_TH),)](x_BLNH, output, *tables, direction, *sizes)
    return output


@triton.jit
def _turn(
    x: tensor,
    output: tensor,
    cos: tensor,
    cos_stride: tensor,
    sin: tensor,
    sin_stride: tensor,
    DIRECTION: constexpr,
    HEADS: constexpr,
    HALF: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    cosine = tl.load(cos + token * cos_stride + column, column < HALF).to(tl.float32)
    sine = tl.load(sin + token * sin_stride + column, column < HALF).to(tl.float32) * DIRECTION
    places, inside = (token * HEADS + head) * 2 * HALF + column, (head < HEADS) & (column < HALF)
    first = tl.load(x + places, inside).to(tl.float32)
    second = tl.load(x + places + HALF, inside).to(tl.float32)
    tl.store(output + places, first * cosine - second * sine, inside)
    tl.store(output + places + HALF, second * cosine + first * sine, inside)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    output: Tensor = _SwiGlu.apply(gate, up)  # type: ignore[no-untyped-call]
    return output


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate := in_memory(gate), up := in_memory(up))
        output, grid = torch.empty_like(gate), (-(-gate.numel() // _NUMBERS_PER_PROGRAM),)
        _gate[grid](gate, up, output, gate.numel(), _NUMBERS_PER_PROGRAM, num_warps=8)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        for_gate, for_up = torch.empty_like(gate), torch.empty_like(up)
        tensors = gate, up, in_memory(gradient), for_gate, for_up
        grid = (-(-gate.numel() // _NUMBERS_PER_PROGRAM),)
        _gate_backward[grid](*tensors, gate.numel(), _NUMBERS_PER_PROGRAM, num_warps=8)
        return for_gate, for_up


@triton.jit
def _gate(gate: tensor, up: tensor, output: tensor, count: tensor, BLOCK: constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    opening = tl.load(gate + places, places < count).to(tl.float32)
    value = tl.load(up + places, places < count).to(tl.float32)
    tl.store(output + places, opening * tl.sigmoid(opening) * value, places < count)


@triton.jit
def _gate_backward(
    gate: tensor,
    up: tensor,
    gradient: tensor,
    for_gate: tensor,
    for_up: tensor,
    count: tensor,
    BLOCK: constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    opening = tl.load(gate + places, places < count).to(tl.float32)
    value = tl.load(up + places, places < count).to(tl.float32)
    share = tl.sigmoid(opening)
    given = tl.load(gradient + places, places < count).to(tl.float32) * share
    tl.store(for_gate + places, given * value * (1 + opening * (1 - share)), places < count)
    tl.store(for_up + places, given * opening, places < count)

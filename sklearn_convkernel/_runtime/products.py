"""Inner products of rows at the best speed that the processor offers."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch

from .device import to_numpy
from .memory import band_values, spans

_BAND_ROWS = 256
_CONVOLVED_ROWS = 4096
_INT8_TILE_ROWS = 1024
# Longer sums could overflow int32.
_FEWEST_INT8_COLUMNS, _MOST_INT8_COLUMNS = 32, 2**17
# A smaller product takes less time than setting its convolution up.
_FEWEST_CONVOLVED_PRODUCTS = 2**24


@dataclass(frozen=True)
class Int8Block:
    """Rows rounded to int8. Each has its own step, so that no value is clipped.

    `norms` has two columns: each row's step, and its squared length after rounding.
    """

    levels: torch.Tensor
    norms: torch.Tensor

    @classmethod
    def of(cls, rows: torch.Tensor, origin: torch.Tensor) -> Self:
        """Round `rows - origin`, in bands that stay in cache."""
        levels, norms = torch.empty_like(rows, dtype=torch.int8), rows.new_empty(len(rows), 2)
        for band in spans(len(rows), band_values(rows.device) // rows.shape[1]):
            values = rows[band] - origin
            steps = int8_steps(values)
            levels[band] = values.div_(steps[:, None]).round_()
            norms[band] = torch.stack([steps, values.square_().sum(dim=1) * steps**2], dim=1)
        return cls(levels, norms)

    @property
    def shape(self) -> torch.Size:
        return self.levels.shape

    @property
    def device(self) -> torch.device:
        return self.levels.device

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.levels[rows], self.norms[rows])

    def to(self, dtype: torch.dtype) -> torch.Tensor:
        return self.levels.to(dtype).mul_(self.norms[:, :1])


Block = torch.Tensor | Int8Block


def int8_steps(rows: torch.Tensor) -> torch.Tensor:
    return (rows.abs().amax(dim=1) / 127).clamp(min=torch.finfo(rows.dtype).tiny)


def has_fast_int8(device: torch.device) -> bool:
    """Whether int8 products beat those of float32: torch's own, or else `int8_kernel`'s."""
    has_only_avx2 = torch.cpu.get_capabilities().get("avx2", False) and not _has_avx512()
    return device.type == "cpu" and (has_only_avx2 or _torch_has_fast_int8())


def _torch_has_fast_int8() -> bool:
    """Without AVX-512 VNNI and oneDNN, torch multiplies int8 in a plain loop."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    has_vnni = torch.cpu.get_capabilities().get("avx512_vnni", False)
    return bool(has_onednn and has_vnni and _is_int8_exact())


@cache
def _is_int8_exact() -> bool:
    """oneDNN can be held to older instructions than the processor has, whose sums saturate."""
    rows = torch.tensor([[127], [-127]], dtype=torch.int8, device="cpu").repeat(32, 256)
    return torch.equal(torch._int_mm(rows, rows.T).long(), rows.long() @ rows.long().T)


def squared_lengths(rows: Block) -> torch.Tensor:
    if isinstance(rows, Int8Block):
        return rows.norms[:, 1]
    return torch.linalg.vector_norm(rows, dim=1).square_()


def add_inner_products(sums: torch.Tensor, left: Block, right: Block, sign: int = 1) -> None:
    """Add `sign * left @ right.T` to `sums`."""
    left = left if sign > 0 else -left.to(sums.dtype)
    if isinstance(left, Int8Block) and isinstance(right, Int8Block) and _is_worth_int8(left):
        return _add_int8_products(sums, left, right)
    left = left.to(sums.dtype)
    is_small = len(left) * right.shape.numel() < _FEWEST_CONVOLVED_PRODUCTS
    if sums.device.type != "cpu" or sums.dtype != torch.float32 or is_small or not _has_avx512():
        sums.addmm_(left, right.to(sums.dtype).T)
        return
    # On AMD processors, torch's 1x1 convolution uses AVX-512, and its matrix product does not.
    for part in spans(len(right), _CONVOLVED_ROWS):
        pixels = right[part].to(sums.dtype)[None, None].permute(0, 3, 1, 2)
        sums[:, part] += torch.conv2d(pixels, left[:, :, None, None])[0, :, 0]


def _add_int8_products(sums: torch.Tensor, left: Int8Block, right: Int8Block) -> None:
    if not _torch_has_fast_int8():
        from .int8_kernel import add_scaled_products

        arrays = sums, left.levels, left.norms[:, 0], right.levels, right.norms[:, 0]
        return add_scaled_products(*map(to_numpy, arrays))
    for part in spans(len(right), _INT8_TILE_ROWS):
        products = torch._int_mm(left.levels, right.levels[part].T).float()
        sums[:, part].addcmul_(products.mul_(left.norms[:, :1]), right.norms[part, 0])


@cache
def _has_avx512() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_f", False))


def _is_worth_int8(rows: Int8Block) -> bool:
    # torch._int_mm also misreads the strides of a single column.
    is_in_range = _FEWEST_INT8_COLUMNS <= rows.shape[1] <= _MOST_INT8_COLUMNS
    return is_in_range and has_fast_int8(rows.device)


def add_lower_gram(gram: torch.Tensor, rows: Block, sign: int = 1) -> None:
    """Add `rows @ rows.T` to the lower triangle of `gram`, since torch has no symmetric product."""
    for band in spans(len(rows), _BAND_ROWS):
        add_inner_products(gram[band, : band.stop], rows[band], rows[: band.stop], sign)


def mirror_lower(gram: torch.Tensor) -> None:
    """Complete what `add_lower_gram` has summed."""
    for band in spans(len(gram), _BAND_ROWS):
        gram[: band.start, band] = gram[band, : band.start].T


def finite(values: torch.Tensor) -> torch.Tensor:
    if not all(bound.isfinite() for bound in values.aminmax()):
        raise ValueError(f"Kernel values overflow {values.dtype}. Scale the features down.")
    return values

"""A table in torch's row-wise quantised format.

A row is its codes, then its scale and its bias, and a value is code × scale + bias. With 8 bits,
those two are float32. With 4 they are float16, and a byte holds two codes, the low one first. So in
both formats the scale and the bias together take `bits` bytes.
"""

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._layout import TableSpec
from . import checks
from .table import Table, sum_rows

# How many values are copied to float32 and quantised at a time.
_CHUNK_VALUES = 1 << 24


class QuantizedTable(Table):
    packed: Tensor

    def __init__(
        self, spec: TableSpec, skips_bad_ids: bool, packed: Tensor, bits: int, dtype: torch.dtype
    ) -> None:
        super().__init__(spec, skips_bad_ids)
        self.bits, self.code_bytes = bits, packed.size(1) - bits
        self.register_buffer("packed", packed)
        # This empty buffer holds the rows' dtype, so that a cast of the model changes it.
        self.register_buffer("like_rows", packed.new_empty(0, dtype=dtype), persistent=False)

    def values(self) -> Tensor:
        return self._decoded(self.packed).to(self.row_dtype())

    def row_dtype(self) -> torch.dtype:
        return self.like_rows.dtype  # type: ignore[return-value]

    def read(self, ids: Tensor) -> Tensor:
        return self._decoded(self.packed.index_select(0, ids))

    def sum_bags(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        # ONNX lacks the fused operators, and a program from torch.export may go on to ONNX.
        if not self.packed.is_cpu or checks.is_compiling() or checks.is_for_onnx():
            return sum_rows(self.read(ids), offsets, weights)
        ids, offsets = ids.contiguous(), offsets.contiguous()
        weights = None if weights is None else weights.contiguous()
        if self.bits == 8:
            sums = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
                self.packed, ids, offsets, per_sample_weights=weights, include_last_offset=True
            )
        else:
            sums = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets(
                self.packed, ids, offsets, per_sample_weights=weights, include_last_offset=True
            )
        return torch.narrow(sums, 1, 0, self.width)

    def _decoded(self, packed: Tensor) -> Tensor:
        codes, tail = packed[:, : self.code_bytes].float(), packed[:, self.code_bytes :].float()
        if self.bits == 8:
            numbers = _from_bytes(torch.unflatten(tail, 1, [2, 4]), 8)
        else:
            numbers = _from_bytes(torch.unflatten(tail, 1, [2, 2]), 5)
            high = (codes / 16).floor()
            codes = torch.stack([codes - 16 * high, high], 2).flatten(1)[:, : self.width]
        return codes * numbers[:, :1] + numbers[:, 1:]

    def fbgemm_weights(self) -> tuple[Tensor, Tensor]:
        """The codes, and the bytes of the scales and biases, which FBGEMM has as float16."""
        numbers = _scales_and_biases(self.packed, self.bits).half()
        _require_finite(self.name, numbers, 0, "has a scale or a bias that is past float16's range")
        return self.packed[:, : self.code_bytes], numbers.view(torch.uint8)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}"


def _from_bytes(parts: Tensor, exponent_bits: int) -> Tensor:
    """The finite floats whose little-endian bytes lie along the last dimension.

    The ONNX that runtimes know cannot reinterpret bytes. Every operation here is exact in float32.
    """
    last = parts.dim() - 1
    head = parts.select(last, -1) * 256 + parts.select(last, -2)
    negative = (head / 32768).floor()
    fields = (head - 32768 * negative) / 2.0 ** (15 - exponent_bits)
    exponent = fields.floor()
    fraction = fields - exponent
    if exponent_bits == 8:
        fraction = fraction + (parts.select(last, 1) * 256 + parts.select(last, 0)) / 2.0**23
    power = torch.pow(2.0, exponent.clamp(min=1.0) - (2.0 ** (exponent_bits - 1) - 1))
    return (1 - 2 * negative) * (fraction + exponent.clamp(max=1.0)) * power


def quantize(name: str, weight: Tensor, bits: int) -> Tensor:
    """Quantises a table with torch's own operators, which run only on the CPU."""
    rows, width = weight.shape
    operators = torch.ops.quantized
    pack = (
        operators.embedding_bag_byte_prepack if bits == 8 else operators.embedding_bag_4bit_prepack
    )
    packed = weight.new_empty((rows, (width * bits + 7) // 8 + bits), dtype=torch.uint8)
    chunk_rows = max(_CHUNK_VALUES // width, 1)
    for first in range(0, rows, chunk_rows):
        values = weight[first : first + chunk_rows].detach().to("cpu", torch.float32)
        _require_finite(name, values, first, "is not finite, so it cannot be quantised")
        if bits == 4 and width % 2:
            values = torch.cat([values, values[:, -1:]], 1)
        part = pack(values.contiguous())
        numbers = _scales_and_biases(part, bits)
        _require_finite(name, numbers, first, f"has too wide a range for {bits} bits")
        packed[first : first + chunk_rows] = part
    return packed


def _scales_and_biases(packed: Tensor, bits: int) -> Tensor:
    tail = packed[:, -bits:].clone(memory_format=torch.contiguous_format)
    return tail.view(torch.float32 if bits == 8 else torch.float16)


def _require_finite(name: str, rows: Tensor, first: int, problem: str) -> None:
    if len(bad := (~rows.isfinite()).any(1).nonzero()):
        raise ArgumentError(f"table '{name}': row {first + int(bad[0])} {problem}")

"""The bit layouts of the floats that the kernels read."""

from typing import NamedTuple


class Encoding(NamedTuple):
    bits: int
    mantissa: int

    @property
    def magnitude_mask(self) -> int:
        return 2 ** (self.bits - 1) - 1

    @property
    def infinity(self) -> int:
        return self.magnitude_mask >> self.mantissa << self.mantissa

    @property
    def lowest_exponent(self) -> int:
        """That of the smallest subnormal."""
        return 2 - 2 ** (self.bits - self.mantissa - 2) - self.mantissa

    @property
    def bins(self) -> int:
        """How many exponents its finite nonzero values have."""
        return (self.infinity >> self.mantissa) - 1 + self.mantissa


ENCODINGS = {
    "float16": Encoding(16, 10),
    "bfloat16": Encoding(16, 7),
    "float32": Encoding(32, 23),
    "float64": Encoding(64, 52),
}

"""The units of a dump's times."""

import enum

from numgap.devtools.etdump.clock import PER_SECOND


class TimeScale(enum.Enum):
    NS = "ns"
    US = "us"
    MS = "ms"
    S = "s"
    CYCLES = "cycles"

    @classmethod
    def _missing_(cls, value: object) -> "TimeScale | None":
        """A member of ExecuTorch's own enum."""
        return cls(value.value) if isinstance(value, enum.Enum) else None

    def ticks_per(self, unit: "TimeScale") -> float:
        return PER_SECOND.get(self.value, 1) / PER_SECOND.get(unit.value, 1)

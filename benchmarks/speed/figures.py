"""A row of the table."""

from dataclasses import dataclass

HEADING = "| Work | Target | Measured | Met | From |\n|---|--:|--:|---|---|"


@dataclass(frozen=True)
class Figure:
    work: str
    measured: float
    basis: str
    at_least: float | None = None
    at_most: float | None = None
    unit: str = ""

    def __str__(self) -> str:
        target, met = "none", ""
        if self.at_least is not None:
            target = f"at least {self.at_least:g}{self.unit}"
            met = "yes" if self.measured >= self.at_least else "**no**"
        if self.at_most is not None:
            target = f"at most {self.at_most:g}{self.unit}"
            met = "yes" if self.measured <= self.at_most else "**no**"
        decimals = 2 if isinstance(self.measured, float) and self.measured < 20 else 0
        measured = f"{self.measured:.{decimals}f}{self.unit}"
        return f"| {self.work} | {target} | {measured} | {met} | {self.basis} |"

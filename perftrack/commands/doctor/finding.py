"""What one check found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    """With a problem, measuring fails or misleads."""
    topic: str
    text: str
    advice: str | None = None

    def __str__(self) -> str:
        line = f"{self.level:<8} {self.topic:<12} {self.text}"
        return f"{line}\n{'':<21} → {self.advice}" if self.advice else line

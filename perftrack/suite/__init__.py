"""What a benchmark is written with. docs/benchmarks.md shows it in use.

Import the base classes from `perftrack`, which also registers them with asv. The names here are for a
benchmark that exports fields of its own.
"""

from perftrack.errors import summarize
from perftrack.suite.rows import OURS, Row
from perftrack.suite.workload import Mode, Workload
from perftrack.text import quantity

__all__ = ["OURS", "Mode", "Row", "Workload", "quantity", "summarize"]

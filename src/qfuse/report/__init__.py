"""What a quantized model runs, in what precision and why: as data, a table and a page."""

from qfuse.report.comparison import Comparison
from qfuse.report.report import Report, build_report

__all__ = ["Comparison", "Report", "build_report"]

"""Tables, figures and the HTML report, all built from a run's stored results."""

from torchswarm.studies.report.document import Report, write_report
from torchswarm.studies.report.sweep import write_sweep_report
from torchswarm.studies.report.tables import format_summary

__all__ = ["Report", "format_summary", "write_report", "write_sweep_report"]

"""The static report that `asv publish` writes. docs/report.md describes it."""

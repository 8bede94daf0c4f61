"""report.html, and the trackers that follow a run."""

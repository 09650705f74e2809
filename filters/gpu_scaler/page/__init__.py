"""The status report as a page, as text and as JSON. No I/O."""

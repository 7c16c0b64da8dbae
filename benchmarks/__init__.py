"""Timings and accuracy beside other libraries. See docs/performance.md."""

"""Mosaic GPU kernels: tiles and memory, no mathematics. Imported on first use."""

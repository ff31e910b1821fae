"""The output folder: names, sidecars, and what it holds."""

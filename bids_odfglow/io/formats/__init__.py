"""File formats: images, gradient tables, tables, models and warps."""

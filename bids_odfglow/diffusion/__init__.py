"""Diffusion MRI on arrays: gradients, correction, fits and registration."""

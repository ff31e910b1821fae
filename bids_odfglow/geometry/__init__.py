"""Manifolds behind one contract, spherical harmonics, means and horizontal flows."""

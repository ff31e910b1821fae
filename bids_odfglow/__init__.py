"""Generate ODFs from diffusion tensors with a manifold GLOW, and test what they preserve."""

__version__ = "0.2.0"

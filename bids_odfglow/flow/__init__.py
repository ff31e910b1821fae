"""The two-stream manifold GLOW of Zhen et al. (AAAI 2021): layers, streams, training, tiling."""

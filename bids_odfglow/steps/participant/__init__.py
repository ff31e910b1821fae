"""The steps that each scan goes through: preprocessing, fits and accuracy."""

"""The steps that train a model and generate from it."""

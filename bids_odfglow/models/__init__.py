"""Trained models as a whole: the shipped one, and how one is trained and applied."""

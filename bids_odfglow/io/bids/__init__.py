"""Reading a dataset: finding and joining runs, and the participants' tables."""

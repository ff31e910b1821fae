"""Group statistics on arrays: designs, permutation tests, multiplicity and overlap."""

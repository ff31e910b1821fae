"""The steps from a cohort's fits to its template and its group tests."""

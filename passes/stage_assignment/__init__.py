"""`StageAssignment` and the search for cuts behind it."""

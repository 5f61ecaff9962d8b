"""`stagecut train`."""

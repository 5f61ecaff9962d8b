"""`stagecut verify`."""

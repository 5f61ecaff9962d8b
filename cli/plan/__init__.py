"""`stagecut plan`."""

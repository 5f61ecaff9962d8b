"""`stagecut calibrate`."""

"""`make gpu-check`: the GPU tests and a benchmark on one GPU, in one report. See docs/gpus.md."""

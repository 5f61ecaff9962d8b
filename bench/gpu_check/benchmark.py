"""A benchmark part, `python -m bench.gpu_check.benchmark SHAPE`. The device is set up before torch loads."""

import sys

from bench.gpu_check.device import find_gpu

if __name__ == "__main__":
    find_gpu()
    from bench.gpu_check.training import compare

    sys.exit(0 if compare(sys.argv[1]) else 1)

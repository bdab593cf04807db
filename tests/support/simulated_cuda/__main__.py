"""Builds the simulated driver in a folder, and prints the folder that has cuda.h."""

import sys
from pathlib import Path

from support import cupti_headers
from support.simulated_cuda import simulated_cuda

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
simulated_cuda(folder)
print(cupti_headers.wheel_file("cupti.h").parent)

"""Where NVIDIA's headers are. Run it to print the compiler flags that find them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

NVCC = shutil.which("nvcc")


def include_flags():
    """nvcc has cuda.h. The headers of NVRTC and cuBLAS may come from their wheels."""
    command = [NVCC, "--dryrun", "-E", "-x", "cu", "-"]
    settings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    folders = re.findall(r'"-I([^"]+)"', settings)[:1]
    folders += [found for folder in sys.path for found in Path(folder).glob("nvidia/*/include")]
    return [f"-isystem{folder}" for folder in folders]


if __name__ == "__main__" and NVCC:
    print(*include_flags(), sep="\n")

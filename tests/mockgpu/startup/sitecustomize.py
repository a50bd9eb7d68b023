"""Start the mock GPU in each Python of the CUDA environment, so that child processes have it too."""

import os
import sys

if sys.prefix == os.environ["MOCKGPU_PREFIX"]:
    # What that environment lacks, such as pytest, comes from the one that ran run.py.
    sys.path.append(os.environ["MOCKGPU_FALLBACK"])

    import mockgpu

    mockgpu.driver()

    from mockgpu import kernels, operators

    operators.install()
    kernels.install()

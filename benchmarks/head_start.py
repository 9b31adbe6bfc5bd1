"""Runs a plain script with the two savings in time that the `numgap` command gives itself.

python benchmarks/head_start.py SCRIPT [ARGUMENTS]
"""

import gc
import runpy
import sys

from numgap.storage.garbage import collecting_rarely

del sys.argv[0]
with collecting_rarely():
    kept = runpy.run_path(sys.argv[0], run_name="__main__")
# Spares the collection at exit.
gc.freeze()

"""Runs first in every Python process that a test starts, however far down."""

import os
import runpy
import sys

if "-m" in sys.orig_argv and "TEST_RUN_FOLDER" in os.environ:
    import forkserver

    forkserver.intercept(sys.orig_argv[sys.orig_argv.index("-m") + 1 :])
if site := os.environ.get("TEST_SITE"):
    runpy.run_path(site)

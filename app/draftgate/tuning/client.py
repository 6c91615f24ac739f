from draftgate.workloads.client import *  # noqa: F403

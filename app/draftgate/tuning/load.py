from draftgate.workloads.load import *  # noqa: F403

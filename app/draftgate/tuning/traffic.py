from draftgate.workloads.traffic import *  # noqa: F403

from draftgate.workloads.prompts import *  # noqa: F403

from draftgate.workloads.prompt_records import *  # noqa: F403

from draftgate.workloads.prompt_files import *  # noqa: F403

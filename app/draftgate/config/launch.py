from draftgate.messages.launch import *  # noqa: F403

"""What the supervisors of one model's nodes tell each other.

A follower sends its whole state, and the leader answers with its own, so no message depends on an
earlier one. No setting travels: each node starts only what its own config declares.
"""

from draftgate.errors import ConfigError, DraftgateError
from draftgate.messages.launch import Message
from draftgate.speculation.setting import Length


class ConfigDigest(Message):
    """All that must be the same in the engines of a group."""

    drafter: str
    """This node's name for it."""
    parts: dict[str, str]
    """A digest of each, since an option may be secret."""

    def differences(self, other: "ConfigDigest") -> list[str]:
        names = self.parts | other.parts
        return [name for name in names if self.parts.get(name) != other.parts.get(name)]


class NodeFailure(Message):
    cause: str
    bad_config: bool = False
    by_host: bool = False

    def error(self) -> DraftgateError:
        return (ConfigError if self.bad_config else DraftgateError)(self.cause)


class FollowerState(Message):
    """From a follower."""

    rank: int
    selected: ConfigDigest | None = None
    offers: tuple[ConfigDigest, ...] = ()
    """All that it could start."""
    run: str | None = None
    """The last that it joined."""
    has_engine: bool = False
    failure: NodeFailure | None = None
    """Of that run. With nothing selected, why the node cannot start at all."""
    leaving: bool = False
    """It was told to stop, and waits for the run to end."""


class GroupRun(Message):
    """One life of the group's engines."""

    id: str
    digest: ConfigDigest
    weights: dict[str, str]
    """A digest of each local file of weights."""
    length: Length | None


class LeaderState(Message):
    """From the leader."""

    run: GroupRun | None = None
    serving: bool = False
    busy: bool = False
    """Whether requests are in flight."""
    exit_reason: NodeFailure | None = None
    """Why the follower is to exit."""

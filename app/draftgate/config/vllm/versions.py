"""The supported versions of vLLM: the one list that the code, tests, image and chart follow.

To add one, give it a line here and run `make facts`.
"""

from dataclasses import dataclass

from draftgate.host.installed import minor_version, release


@dataclass(frozen=True)
class Version:
    release: str
    rig_wheels: tuple[str, ...] = ()
    """What its test rig needs beyond the lock, torch apart. The lock holds the oldest itself."""

    @property
    def name(self) -> str:
        return minor_version(self.release)


SUPPORTED = (
    Version("0.32.0"),
    Version("0.35.0", ("compressed-tensors==0.20.1", "orjson==3.13.0", "xgrammar==0.2.9")),
    Version("0.36.0", ("compressed-tensors==0.20.1", "meteorjson==3.13.0", "xgrammar==0.2.9")),
)
OLDEST, NEWEST = SUPPORTED[0], SUPPORTED[-1]
NAMES = tuple(version.name for version in SUPPORTED)


def nearest(installed: str) -> Version:
    """The one that an installed vLLM is taken for: itself, or else the next above it."""
    return next((v for v in SUPPORTED if release(v.release) >= release(installed)), NEWEST)


def since(name: str) -> tuple[str, ...]:
    """That supported version, and the later ones."""
    return NAMES[NAMES.index(name) :]


def warning(installed: str) -> str | None:
    if minor_version(installed) in NAMES:
        return None
    return f"vLLM {installed} is not a supported version ({', '.join(NAMES)}). Trying it anyway"

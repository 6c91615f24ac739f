"""`draftgate forget`: remove a user's or a tenant's records from captured traffic."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from draftgate.capture import users
from draftgate.capture.erasing import erase
from draftgate.capture.records import VERSION_KEY, Owner, head_of
from draftgate.capture.uses import heads_trained_on
from draftgate.errors import ConfigError, DraftgateError
from draftgate.measuring.progress import printable


def run(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if not (args.user or args.tenant):
        raise ConfigError("say whose records to remove: --user USER, or --tenant NAME")
    if not all(each.strip() for each in (*args.user, *args.tenant)):
        raise ConfigError("--user or --tenant is empty, so nothing was removed. Give it a name")
    if not (folder := args.folder.expanduser()).is_dir():
        raise ConfigError(f"{folder} is no folder. Give the one that the server captures to")
    try:
        return _forget(folder, args.user, {each.strip().lower() for each in args.tenant})
    except OSError as error:
        raise DraftgateError(
            f"cannot change {error.filename or folder}: {error.strerror}. Some records may remain. "
            "Captured files are private: run this as the server's user"
        ) from error


def _forget(folder: Path, names: list[str], tenants: set[str]) -> int:
    key = users.read_key(folder)
    hashes = {users.hash_of(name, key) for name in names if key}
    mark = users.mark_of(key) if key else None
    seen: Counter[str] = Counter()

    def matches(owner: Owner) -> bool:
        return (not tenants or owner.tenant in tenants) and (not names or owner.user in hashes)

    def unwanted(line: bytes) -> bool:
        if not (head := head_of(line)):
            seen["old"] += VERSION_KEY.encode() in line[:64]
            return False
        seen["new"] += 1
        if names and (own := head.owner.user) and not (mark and own.startswith(mark)):
            seen["unkeyed"] += not tenants or head.owner.tenant in tenants
        return matches(head.owner)

    removed = sum(erase(file, unwanted) for file in _files_in(folder))
    heads, total = heads_trained_on(folder, matches), seen["old"] + seen["new"]
    if not (total or key or heads):
        raise ConfigError(
            f"{folder} has no captured records. Is it the one that capture writes to?"
        )
    print(f"Removed {removed:,} of {total:,} records.")
    if seen["old"]:
        print(
            f"{seen['old']:,} records are from before capture noted tenants and users, and were "
            "left. To be sure of those, delete their files."
        )
    if heads:
        print(
            "These heads were trained on such records, and may reveal them. Train them anew, "
            "and for a folder of revisions name a new one:"
        )
        print(*(f"  {printable(head)}" for head in heads), sep="\n")
    else:
        print("No head is known to have been trained on them. One trained on a copy is not known.")
    if removed:
        print(
            "The --out folders of `tune` and `train` keep the prompts that they used. So does "
            "`.trainer` in a folder of revisions, during a round and after one that was killed."
        )
    if seen["unkeyed"]:
        raise DraftgateError(
            f"{seen['unkeyed']:,} records could not be searched for that user, since they were not "
            f"written with {folder / users.KEY_FILE}. Put their key there, or use --tenant"
        )
    return 0


def _files_in(folder: Path) -> Iterator[Path]:
    """With those that a server renames meanwhile."""
    done: set[Path] = set()
    while new := set(folder.iterdir()) - done:
        done |= new
        yield from (file for file in new if file.suffix.lower() == ".jsonl" and file.is_file())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "draftgate forget",
        description="Remove a user's or a tenant's records from captured traffic. Servers may be "
        "writing to the folder meanwhile. Each option may be repeated. With both, it is that user "
        "of that tenant.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="The capture folder.")
    for flag, name, meaning in (
        ("--user", "USER", "The `user` that the requests gave."),
        ("--tenant", "NAME", "As in the key file, or in the access log."),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=name, help=meaning)
    return parser

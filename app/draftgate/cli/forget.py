"""`draftgate forget`: remove a user's or a tenant's records from captured traffic."""

import argparse
from collections import Counter
from pathlib import Path

from draftgate.capture import users
from draftgate.capture.erasing import erase
from draftgate.capture.records import Owner, head_of
from draftgate.capture.uses import heads_trained_on
from draftgate.errors import ConfigError, DraftgateError
from draftgate.measuring.progress import printable


def run(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if not (args.user or args.tenant):
        raise ConfigError("say whose records to remove: --user USER, or --tenant NAME")
    if not (folder := args.folder.expanduser()).is_dir():
        raise ConfigError(f"{folder} is no folder. Give the one that the server captures to")
    try:
        return _forget(folder, args.user, args.tenant and args.tenant.strip().lower())
    except OSError as error:
        raise DraftgateError(
            f"cannot change {error.filename or folder}: {error.strerror}. Some records may remain. "
            "Captured files are private: run this as the server's user"
        ) from error


def _forget(folder: Path, user: str | None, tenant: str | None) -> int:
    key = users.read_key(folder)
    hashed = users.hash_of(user, key) if user and key else ""
    left: Counter[str] = Counter()

    def matches(owner: Owner) -> bool:
        return (not tenant or owner.tenant == tenant) and (not user or owner.user == hashed)

    def unwanted(line: bytes) -> bool:
        if not (head := head_of(line)):
            left["old"] += b"draftgate_capture" in line[:64]
            return False
        if (
            user
            and (theirs := head.owner.user)
            and not (key and theirs.startswith(users.mark_of(key)))
        ):
            left["unkeyed"] += not tenant or head.owner.tenant == tenant
        return matches(head.owner)

    files = sorted(file for file in folder.iterdir() if file.suffix.lower() == ".jsonl")
    removed = sum(erase(file, unwanted) for file in files if file.is_file())
    print(f"Removed {removed:,} record{'s' * (removed != 1)}.")
    if left["old"]:
        print(
            f"{left['old']:,} records are from before capture noted tenants and users, and were "
            "left. To be sure of those, delete their files."
        )
    if heads := heads_trained_on(folder, matches):
        print("These heads were trained on such records, and may reveal them. Train them anew:")
        print(*(f"  {printable(head)}" for head in heads), sep="\n")
    else:
        print("No head is known to have been trained on them. One trained on a copy is not known.")
    if left["unkeyed"]:
        raise DraftgateError(
            f"{left['unkeyed']:,} records could not be searched for that user, since they were not "
            f"written with {folder / users.KEY_FILE}. Put their key there, or use --tenant"
        )
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "draftgate forget",
        description="Remove a user's or a tenant's records from captured traffic. Servers may be "
        "writing to the folder meanwhile. With both options, it is that user of that tenant.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="The capture folder.")
    parser.add_argument("--user", help="The `user` that the requests gave.")
    parser.add_argument(
        "--tenant", metavar="NAME", help="As in the key file, or in the access log."
    )
    return parser

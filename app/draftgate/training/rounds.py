"""`train --publish`: rounds that each continue the head that serves, and publish a revision."""

import argparse
import contextlib
import fcntl
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from draftgate.config.schema import Config, Drafter, only_model
from draftgate.drafters.resolved import ResolvedConfig
from draftgate.drafters.revisions.folder import RevisionFolder
from draftgate.drafters.revisions.state import State
from draftgate.errors import ConfigError, DraftgateError
from draftgate.measuring.progress import duration, say
from draftgate.prompts.captured import Audience, TooFew
from draftgate.training import report
from draftgate.training.head_spec import METHODS, plan_head
from draftgate.training.pipeline import Pipeline, free_name
from draftgate.training.traffic import RoundsTraffic, note_head, read_round
from draftgate.training.workspace import Record, Workspace
from draftgate.tuning.folder import Folder, open_folder

PRIVATE = ".trainer"
_LOCK = ".trainer.lock"


class Rounds:
    def __init__(
        self, args: argparse.Namespace, resolved: ResolvedConfig, audience: Audience
    ) -> None:
        self._args, self._config, self._audience = args, resolved.config, audience
        self._name, self._model = only_model(resolved.config)
        self.folder = RevisionFolder(args.publish)
        own = (name for name, each in self._model.drafters.items() if self._watches(each))
        self.watcher = next(own, None)
        """The drafter whose `updates` is this folder."""
        speculation = (
            resolved.models[self._name].plans[self.watcher or self._model.drafter].speculation
        )
        is_head = (
            speculation
            and speculation.method in METHODS
            and args.method in (None, speculation.method)
        )
        if self.watcher and (args.start or not is_head):
            raise ConfigError(
                f"a round continues the head of the drafter '{self.watcher}', whose `updates` is "
                "this folder. Leave out --from and --method"
            )
        self._base: str | None = args.start
        if speculation and is_head and not args.start:
            self._base = speculation.vllm_config.get("model")

    def _watches(self, drafter: Drafter) -> bool:
        return (
            bool(drafter.updates)
            and Path(drafter.updates or "").resolve() == self.folder.path.resolve()
        )

    def repeat(self, seconds: float, then: Callable[[], None]) -> None:
        """Until interrupted. A mistake in the command ends it at once."""
        with contextlib.suppress(BlockingIOError), self._turn():
            pass
        if not (self._args.prompts.exists() or self._reads_own_capture):
            raise ConfigError(f"there is no {self._args.prompts}. Check --prompts")
        while True:
            due = time.monotonic() + seconds
            try:
                self.run_one(then)
            except Exception as error:
                cause = (
                    error if isinstance(error, DraftgateError | OSError) else traceback.format_exc()
                )
                say(f"This round failed, and the next one will run: {cause}")
            if (left := due - time.monotonic()) > 0:
                say(f"The next round begins in {duration(left)}.")
                time.sleep(left)

    def run_one(self, then: Callable[[], None]) -> None:
        """`then` is called once there is a revision."""
        try:
            with self._turn(), self._private() as private:
                try:
                    self._learn(Workspace(Folder(private)))
                except TooFew as lack:
                    say(f"This round is skipped: {lack}")
                if self.folder.own_names():
                    then()
        except BlockingIOError:
            say(f"This round is skipped: another trainer is at work on {self.folder.path}")

    def serving_config(self, config: Config) -> Config:
        """With a drafter that takes the revisions, selected."""
        model, base = (
            config.models[self._name],
            self._base or str(self.folder.path / self.folder.own_names()[0]),
        )
        selected = (
            model.drafters.get(model.drafter) if self._base and not self._args.start else None
        )
        name = model.drafter if selected else free_name("trained", model)
        head = (selected or Drafter(model=base)).model_copy(
            update={"updates": str(self.folder.path)}
        )
        model = model.model_copy(
            update={"drafter": name, "drafters": {**model.drafters, name: head}}
        )
        return config.model_copy(update={"models": config.models | {self._name: model}})

    def _learn(self, workspace: Workspace) -> None:
        args, folder, start = self._args, self.folder, self._start()
        traffic = self._traffic(workspace.path)
        spec = plan_head(self._name, self._model, args.method, start)
        workspace.cap(spec, args.max_disk_gb)
        head = "continues the head that serves" if start else "makes a new head"
        say(f"This round takes {traffic.summary}, and {head}.")
        record = Record(method=spec.method, start=start, identity={})
        workspace.begin(record, traffic.prompts)
        if traffic.until is not None:
            note_head(args.prompts, folder.path, self._base, traffic.owners)
        Pipeline(args, self._config, spec, record, workspace).answer(traffic.prompts)
        # The last round's revision may have won its trial meanwhile.
        record.start = self._start()
        Pipeline(args, self._config, spec, record, workspace).learn()
        say(report.summary(record))
        assert record.learning
        if record.learning.best.step or not start:
            say(f"Published revision {folder.publish(workspace.drafter)} in {folder.path}.")
        else:
            say("Nothing is published, since training did not improve the head.")
        with folder.changing() as state:
            state.trained_until = traffic.until or state.trained_until
            state.prompts_digest = traffic.digest
        if pruned := folder.prune([folder.name_of(self._base) if self._base else None]):
            say(f"Deleted old revisions: {', '.join(pruned)}.")

    def _start(self) -> str | None:
        """With no head in the config, servers have the first revision as their own."""
        first = (str(self.folder.path / name) for name in self.folder.own_names())
        return str(kept) if (kept := self.folder.kept()) else self._base or next(first, None)

    @property
    def _reads_own_capture(self) -> bool:
        capture = self._model.capture
        return bool(capture and Path(capture.dir).resolve() == self._args.prompts.resolve())

    def _traffic(self, scratch: Path) -> RoundsTraffic:
        args, capture = self._args, self._model.capture
        if self._reads_own_capture and not args.prompts.exists():
            raise TooFew(f"no server has captured anything in {args.prompts} yet")
        audience, state = replace(self._audience, scratch=scratch), self.folder.read() or State()
        max_age = capture.max_age if capture and self._reads_own_capture else None
        return read_round(args.prompts, audience, state, max_age, args.encoding)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Raises BlockingIOError while another trainer has it."""
        with contextlib.ExitStack() as stack:
            try:
                self.folder.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.folder.path / _LOCK).open("a"))
            except OSError as error:
                raise ConfigError(
                    f"--publish {self.folder.path} cannot be written: {error.strerror}"
                ) from error
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    @contextlib.contextmanager
    def _private(self) -> Iterator[Path]:
        """Only the logs outlast a round. What a killed one left is deleted, and never resumed."""
        with open_folder(self._args.out or self.folder.path) as parent:
            shutil.rmtree(private := parent.path / PRIVATE, ignore_errors=True)
            private.mkdir(mode=0o700)
            try:
                yield private
            finally:
                for part in private.iterdir():
                    if part != Folder(private).logs:
                        shutil.rmtree(part) if part.is_dir() else part.unlink()

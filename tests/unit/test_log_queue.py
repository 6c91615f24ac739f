import errno
import os
import tempfile

import pytest

from draftgate.errors import ConfigError
from draftgate.host.log_queue import LogQueue, dropped_lines
from draftgate.processes import log_files


@pytest.mark.parametrize("blocking", [True, False])
def test_each_line_arrives_in_order_or_is_counted(caplog, blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    target, before = LogQueue(writer, "the pipe"), dropped_lines["stdout"]
    for number in range(3000):
        target.put(b"%999d\n" % number, "stdout")
    target.close()
    with os.fdopen(reader) as pipe:
        arrived = [int(line) for line in pipe]
    lost = dropped_lines["stdout"] - before
    assert arrived == sorted(set(arrived))
    assert len(arrived) + lost == 3000
    assert lost > 1000
    assert "Log lines for the pipe are dropped" in caplog.messages[0]
    assert "the pipe takes log lines again" in caplog.messages[-1]


def test_a_full_disk_is_named_once(caplog):
    target = LogQueue(os.open("/dev/full", os.O_WRONLY), "the file")
    for _ in range(3):
        target.put(b"line\n", "engine")
        target.flush(60)
    target.close()
    [message] = caplog.messages
    assert "No space left on device" in message


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
@pytest.mark.parametrize("configured", [True, False])
def test_an_unwritable_log_folder_does_not_stop_a_start(monkeypatch, tmp_path, number, configured):
    def refuse(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in ("TemporaryFile", "mkdtemp", "mkstemp"):
        monkeypatch.setattr(tempfile, name, refuse)
    folder = log_files.log_folder(str(tmp_path) if configured else None)
    assert log_files.new_log_if_possible(folder, "m") is None


def test_a_log_dir_that_names_a_file_is_a_mistake():
    with pytest.raises(ConfigError, match="Name a writable folder"):
        log_files.log_folder(__file__)

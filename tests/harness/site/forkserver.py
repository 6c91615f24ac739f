"""Spares tests the import of vLLM, which is most of what an engine's start costs.

The process that would import it becomes a stub. A server that has imported it forks the real one,
which takes the stub's arguments, streams and process group. The stub ends as that one does.
A gateway needs no stub: the test's own process asks for it, and adopts it.
There is a server for each set of variables, since libraries read some as they are imported.
"""

import atexit
import contextlib
import fcntl
import gc
import hashlib
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

ENGINE, TRAINER, GATEWAY = "draftgate.engine", "draftgate.training.trainer", "draftgate.cli.serve"
# A missing one is passed over: they differ between versions.
VLLM_MODULES = (
    "draftgate.engine.server",
    "draftgate.engine.length.scheduler",
    "vllm.v1.executor.uniproc_executor",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.model_runner",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.qwen3",
    "vllm.model_executor.models.llama_eagle3",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.compilation.backends",
    "xgrammar",
)
# Read only after the imports, so they need no server of their own.
READ_LATE = (
    *("PYTEST_", "TEST_", "CYCLE_", "PYTHONPATH", "DRAFTGATE_ENGINE_", "DRAFTGATE_SERVER_"),
    *(
        "VLLM_RPC_BASE_PATH",
        "VLLM_HOST_IP",
        "GLOO_",
        "NCCL_",
        "TORCHINDUCTOR_CACHE_DIR",
        "VLLM_NO_USAGE",
    ),
    *(
        "HF_HUB_DISABLE_TELEMETRY",
        "DRAFTGATE_ADMIN_KEY",
        "DRAFTGATE_PEER_KEY",
        "DRAFTGATE_API_KEY",
        "DRAFTGATE_SUFFIX_",
        "NUMBA_",
    ),
    *("VLLM_ENABLE_", "VLLM_CPU_OMP_", "VLLM_WORKER_", "VLLM_SERVER_DEV_", "VLLM_ALLOW_RUNTIME_"),
)
IDLE_SECONDS = 1200


def note_start():
    with Path(os.environ["TEST_RUN_FOLDER"], "starts").open("a") as starts:
        print(os.environ.get("PYTEST_CURRENT_TEST", ""), file=starts)


def intercept(words):
    """`words` are a module and its arguments. Returns only if it is to run in this process."""
    module, folder = words[0], Path(os.environ["TEST_RUN_FOLDER"])
    if module == ENGINE:
        note_start()
    imports_vllm = module.startswith(ENGINE) or module.endswith(("_probe", "vllm_facts"))
    if (imports_vllm or module == TRAINER) and not os.environ.get("TEST_COLD_START"):
        _be_stub(words, folder)


def fork_gateway(words, env, cwd, log):
    """Gives its process id. It becomes this process's child, which `costs.Meter` has seen to."""
    early = {name: env.get(name, "") for name in ("PYTHONPATH", "SSL_CERT_FILE", "TEST_RUN_FOLDER")}
    early = {name: value for name, value in early.items() if value}
    order = {"words": words, "env": env, "cwd": str(cwd), "group": os.getpgrp(), "adopted": True}
    early["PYTHONDONTWRITEBYTECODE"] = "1"
    with (
        _connect(Path(env["TEST_RUN_FOLDER"]), GATEWAY, early) as connection,
        Path(os.devnull).open() as null,
    ):
        streams = [null.fileno(), log.fileno(), log.fileno()]
        socket.send_fds(connection, [json.dumps(order).encode()], streams)
        pid = int(connection.recv(64))
        connection.recv(64)  # The process between has ended.
    return pid


def _be_stub(words, folder):
    env = dict(os.environ)
    if words[0] != TRAINER:
        from draftgate.engine.cpu import apply_defaults

        launch = json.loads(Path(words[1]).read_bytes()) if words[0] == ENGINE else {}
        apply_defaults(launch.get("options", {}), env, launch.get("cpu_share", 1))
    early = {name: value for name, value in env.items() if not name.startswith(READ_LATE)}
    paths = env.get("PYTHONPATH", "").split(os.pathsep)
    early["PYTHONPATH"] = os.pathsep.join(path for path in paths if "engine/site" not in path)
    # They reach the real process through the group. This one must outlast it.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    connection = _connect(folder, TRAINER if words[0] == TRAINER else ENGINE, early)
    late = {name: value for name, value in env.items() if name.startswith(READ_LATE)}
    order = {"words": words, "env": late, "cwd": str(Path.cwd()), "group": os.getpgrp()}
    socket.send_fds(connection, [json.dumps(order).encode()], [0, 1, 2])
    if not (answer := connection.recv(64)):
        os.write(2, f"RuntimeError: the fork server ended. Its log is in {folder}\n".encode())
    if (status := int(answer or 1)) < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _connect(folder, kind, env):
    name = hashlib.sha256(json.dumps([kind, env], sort_keys=True).encode()).hexdigest()[:8]
    address, connection = (
        folder / f"{name}.sock",
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET),
    )
    with (folder / f"{name}.log").open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if connection.connect_ex(str(address)):
            address.unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(str(address))
                listener.listen()
                command = [sys.executable, "-P", __file__, kind, str(listener.fileno())]
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                keep = [listener.fileno()]
                subprocess.run(command, env=env, pass_fds=keep, process_group=0, **streams)
                connection.connect(str(address))
        fcntl.flock(log, fcntl.LOCK_UN)
    return connection


def _import(kind):
    gc.disable()
    if kind == GATEWAY:
        importlib.import_module(GATEWAY)
    elif kind == TRAINER:
        from draftgate.host import installed

        installed.hide_mismatched_add_ons()
        importlib.import_module(f"{TRAINER}.launch")
    else:
        from draftgate.engine.patches import apply, hooks, pydantic_errors

        hooks.install()
        apply.apply("first_bad_item", pydantic_errors.fail_fast)
        sys.meta_path.insert(
            0, hooks.AfterImport("vllm.v1.spec_decode.ngram_proposer", _cache_numba)
        )
        for module in VLLM_MODULES:
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _cache_numba(ngram):
    """Or each engine would compile the same two functions."""
    ngram.batch_propose_numba.enable_caching()
    ngram._find_longest_matched_ngram_and_propose_tokens.enable_caching()


def _serve(listener):
    """Returns only in a forked process, with the stub's order and streams."""
    address, stubs, used = Path(listener.getsockname()), {}, time.monotonic()
    while address.exists() and (stubs or time.monotonic() < used + IDLE_SECONDS):
        if select.select([listener], [], [], 0.02 if stubs else 0.5)[0]:
            stub, _ = listener.accept()
            order, streams, *_ = socket.recv_fds(stub, 2**16, 3)
            if not (pid := os.fork()):
                if json.loads(order).get("adopted") and (orphan := os.fork()):
                    stub.send(b"%d" % orphan)
                    os._exit(0)
                for connection in (listener, stub, *stubs.values()):
                    connection.close()
                return json.loads(order), streams
            stubs[pid] = stub
            for stream in streams:
                os.close(stream)
        for pid in list(stubs):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                with contextlib.suppress(OSError), stubs.pop(pid) as stub:
                    stub.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))
                used = time.monotonic()
    os._exit(0)


def _become(order, streams):
    os.setpgid(0, order["group"])
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(order["env"])
    os.chdir(order["cwd"])
    module, *sys.argv[1:] = order["words"]
    if module.startswith(("tests.", "scripts.")):
        sys.path.insert(0, str(Path(__file__).parents[3]))
    if site := os.environ.get("TEST_SITE"):
        runpy.run_path(site)
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if stop.code:
            raise
    if not order.get("adopted"):
        # Taking torch and vLLM apart, object by object, would cost as much as the start.
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    if os.fork():  # So that it is no descendant of the first stub.
        os._exit(0)
    _import(sys.argv[1])
    _become(*_serve(socket.socket(fileno=int(sys.argv[2]))))

"""`draftgate serve` with stand-in engines and short pauses."""

import functools
import json
import os
import sys
from pathlib import Path

from draftgate.cli import main, serve
from draftgate.gateway.relay.routes import RELAYED
from draftgate.host import installed
from draftgate.supervisor.policy import Policy

os.environ["STAND_IN_ROUTES"] = json.dumps([route.name for route in RELAYED])
policy = Policy(
    # With no `sitecustomize`, which is for vLLM.
    command=(sys.executable, "-EBu", str(Path(__file__).with_name("stand_in.py"))),
    first_backoff=float(os.environ.get("FIRST_BACKOFF", 0.05)),
    steady_after=float(os.environ.get("STEADY_AFTER", 300)),
    stop_grace=1,
    node_silence=float(os.environ.get("NODE_SILENCE", 15)),
)
if os.environ.get("AS_ON_GPUS"):
    installed.is_cpu_build = lambda: False
serve.run = functools.partial(serve.run, policy=policy)
sys.exit(main.main(["serve", *sys.argv[1:]]))

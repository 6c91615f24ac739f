"""Runs in every process of a test's engine. While a file exists, it cuts answers off unseen.

A prompt names the numbers of tokens at which, as in `cut 5 17;`. What follows is lost on its way
out of EngineCore, as at a crash, and the request is noted in that file.
"""

import os
import re
import sys
from pathlib import Path

from draftgate.engine.patches.hooks import AfterImport

CUTS, NAME = Path(os.environ["CUTS_FILE"]), "vllm.v1.core.sched.scheduler"


def cut_answers(module):
    update, add, left = module.Scheduler.update_from_output, module.Scheduler.add_request, {}

    def add_request(self, request):
        prompt = bytes(token for token in request.prompt_token_ids if token < 256)
        if CUTS.exists() and (found := re.search(rb"cut ([\d ]+);", prompt)):
            # The choices of one request are cut apart.
            shift = 3 * int(index[1]) if (index := re.match(r"(\d)_", request.request_id)) else 0
            later = [int(at) + shift - request.num_output_tokens for at in found[1].split()]
            # The last tokens before a cut may have made no event, and are then generated again.
            if later := [count for count in later if count > 4 * bool(request.num_output_tokens)]:
                left[request.request_id] = later[0]
        add(self, request)

    def update_from_output(self, *args):
        by_client = update(self, *args)
        for batch in by_client.values():
            for output in [each for each in batch.outputs if each.request_id in left]:
                count, key = left[output.request_id], output.request_id
                left[key] = max(0, count - len(output.new_token_ids))
                if len(output.new_token_ids) > count:
                    output.new_token_ids = output.new_token_ids[:count]
                    output.finish_reason = output.stop_reason = None
                    if logprobs := getattr(output, "new_logprobs", None):
                        output.new_logprobs = logprobs.slice_request(0, count)
                    self.finish_requests(key, module.RequestStatus.FINISHED_ABORTED)
                    with CUTS.open("a") as file:
                        print(key, file=file)
        return by_client

    module.Scheduler.add_request = add_request
    module.Scheduler.update_from_output = update_from_output


if NAME in sys.modules:
    cut_answers(sys.modules[NAME])
else:
    sys.meta_path.insert(0, AfterImport(NAME, cut_answers))

"""Every change that draftgate makes to vLLM. The manual points here for the list."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from draftgate.config.vllm.versions import NAMES, since
from draftgate.engine import network
from draftgate.engine.continuation import core as continuation
from draftgate.engine.lookup import merging
from draftgate.engine.patches import drafter_switch, graphs, reports, suffix, triton_interpreter
from draftgate.engine.patches.answers import limits, lora, seeds
from draftgate.engine.patches.v032 import lora_logits, named_logprobs, processors, sampler
from draftgate.engine.patches.v032 import seeds as seeds_v1
from draftgate.engine.tenants import apart, fairness
from draftgate.host import installed
from draftgate.messages.variables import interpreter_requested


@dataclass(frozen=True)
class Patch:
    name: str
    module: str
    why: str
    without: str
    """What is lost if it fails, to follow "Without it, "."""
    versions: tuple[str, ...] = NAMES
    """Where it is expected. Elsewhere it is tried too, and missed by nobody."""
    wanted: Callable[[], bool] = lambda: True
    at_start: Callable[[], bool | None] | None = None
    on_import: Callable[[ModuleType], bool | None] | None = None
    """With neither of these two, the engine calls `apply` once the object to change exists."""
    keeps_apart: bool = False
    """If it fails, the engine refuses all requests once the server has several tenants."""
    continues: bool = False
    """If it fails, the engine continues no stream."""


_V032 = ("0.32",)
_SKIPPING = "Skips the drafter at length 0, and times it."
_UNSKIPPED = "the drafter runs at length 0, so `auto` can be slower than no drafter"
_SUFFIX = (
    "Keeps the suffix drafter from remembering tenants' answers, and those that `tune` measures."
)
_UNSHARED = "a server with several tenants refuses this model's requests"
_SEEDS = "Draws a seeded request's tokens as with no drafter, and accepts the drafts that match."
_UNREPEATABLE = "a seed's text depends on the drafts, so `auto` does not repeat it"
_PLAIN_LAYERS = "Gives a head the target's shared layers without their LoRA wrappers."
_HEAD_DIES = "a head that shares the target's embeddings kills an engine that has LoRA"
_OWN_LAYER = "Scores each token of a prompt with the output layer of its own request's adapter."
_OTHERS_LAYER = "with LoRA, `prompt_logprobs` can be wrong or kill the engine"
_REFUSED = "`logit_bias` and `min_p` get a 400 beside a drafter"
_BREAKS_OFF = "a stream ends with an error when its engine is lost"
_FLATTERED = f"{_UNSHARED}, and `tune` overrates the suffix drafter"

PATCHES = (
    Patch(
        "control_routes",
        "vllm.entrypoints.launchers.app",
        "Puts the supervisor's routes ahead of any `--middleware`.",
        "the engine cannot start",
    ),
    Patch(
        "length_control",
        "vllm.v1.core.sched.scheduler",
        "Replaces the table of proposal lengths, and adds a call to EngineCore that sets one.",
        "the proposal length is fixed",
    ),
    Patch(
        "head_updates",
        "vllm.v1.engine.core",
        "Adds a call to EngineCore that has the workers load other weights into the head.",
        "`updates` does not apply",
    ),
    Patch(
        "drafter_switch",
        "vllm.v1.worker.gpu.model_runner",
        _SKIPPING,
        _UNSKIPPED,
        on_import=drafter_switch.patch_v2,
    ),
    Patch(
        "lookup",
        "vllm.v1.worker.gpu.model_runner",
        "Puts copies from a request's own text, or from its prediction, among the drafts.",
        "only the drafter drafts, and `prediction` gains nothing",
    ),
    Patch(
        "lookup_history",
        "vllm.v1.worker.gpu.model_runner",
        "Keeps the requests' tokens on the GPU, where the lookup searches them.",
        "the lookup reads them from host memory, which is slower",
        on_import=merging.keep_history_on_device,
    ),
    Patch(
        "predictions",
        "vllm.entrypoints.openai.chat_completion.serving",
        "Takes a request's `prediction` to the scheduler, and adds its counts to `usage`.",
        "`prediction` is ignored",
    ),
    Patch(
        "cache_holes",
        "vllm.v1.core.kv_cache_manager",
        "Tracks the cached blocks that a skipped drafter missed, and has them computed again.",
        _UNSKIPPED,
    ),
    Patch(
        "one_block_table",
        "vllm.config.scheduler",
        "Has a head of one sliding-window layer share the block table of a target with no window.",
        "each of the target's layers gets its own table, which slows every step",
    ),
    Patch(
        "graph_sizes",
        "vllm.config.vllm",
        "Gives each candidate length its GPU graphs, and bounds their number.",
        "`auto` captures many more graphs, and some lengths lack one at a full batch",
        since("0.35"),
        on_import=graphs.wrap,
    ),
    Patch(
        "stop_metrics",
        "vllm.v1.core.sched.scheduler",
        "Sends a request's acceptance with each step, since stop strings are matched later.",
        "an answer that a stop string ends has no `metrics.speculative_decoding`",
        on_import=reports.send_acceptance_early,
    ),
    Patch(
        "error_reports",
        "logging",
        "Passes the exceptions that vLLM's processes log on to the supervisor.",
        "the cause of a failure is read from the log, with less advice",
        at_start=reports.report_logged_errors,
    ),
    Patch(
        "first_bad_item",
        "pydantic_core.core_schema",
        "Stops validating a request's list or mapping at its first bad item.",
        "one request with many bad items holds up all others",
    ),
    Patch(
        "seeds",
        "vllm.v1.worker.gpu.spec_decode.rejection_sampler",
        _SEEDS,
        _UNREPEATABLE,
        on_import=seeds.patch_rejection,
    ),
    Patch(
        "full_context",
        "vllm.config.vllm",
        "Extends a draft model's RoPE table to the target's context.",
        "a draft model with a shorter context lowers the engine's",
        since("0.35"),
        on_import=limits.keep_context,
    ),
    Patch(
        "beam_lists",
        "vllm.sampling_params",
        "Lets a beam search have `allowed_token_ids` beside a drafter.",
        "such a request gets a 400",
        since("0.35"),
        on_import=limits.allow_beam_lists,
    ),
    Patch(
        "stored_responses",
        "vllm.entrypoints.openai.responses.serving",
        "Keeps stored responses by tenant and within a bound, and gives the gateway a copy.",
        f"they grow without end and are lost with the engine, and {_UNSHARED}",
        keeps_apart=True,
    ),
    Patch(
        "response_streams",
        "vllm.entrypoints.openai.responses.serving",
        "Ends the stream of a response that failed or was cancelled with an error event.",
        "such a stream breaks off, or never ends",
    ),
    Patch(
        "stream_notes",
        "vllm.v1.engine.async_llm",
        "Notes a stream's outputs, replays them, and derives its ids and times from the notes.",
        _BREAKS_OFF,
        continues=True,
    ),
    Patch(
        "earlier_tokens",
        "vllm.v1.request",
        "Starts a continued request with its earlier tokens as its output.",
        _BREAKS_OFF,
        on_import=continuation.restore_outputs,
        continues=True,
    ),
    Patch(
        "earlier_grammar",
        "vllm.v1.structured_output",
        "Advances a continued request's grammar past its earlier tokens.",
        _BREAKS_OFF,
        on_import=continuation.advance_grammars,
        continues=True,
    ),
    Patch(
        "tenant_requests",
        "vllm.v1.engine.input_processor",
        "Salts the prefix cache by tenant, and marks each request as its tenant's.",
        _UNSHARED,
        keeps_apart=True,
    ),
    Patch(
        "tenant_media",
        "vllm.multimodal.processing.inputs",
        "Caches media by tenant, also where a client names it by an id.",
        _UNSHARED,
        on_import=apart.mark_media,
        keeps_apart=True,
    ),
    Patch(
        "tenant_turns",
        "vllm.v1.core.sched.request_queue",
        "Gives tenants turns in the queue of waiting sequences.",
        "one tenant's backlog holds up all others",
        on_import=fairness.take_turns,
    ),
    Patch(
        "tenant_tokens",
        "vllm.v1.engine.output_processor",
        "Counts tokens by tenant.",
        "tenants' tokens are not counted",
    ),
    Patch(
        "public_media",
        "vllm.connections",
        "Fetches media from public addresses only, and from `allowed_media_domains`.",
        "a multimodal model cannot start",
    ),
    Patch(
        "store_address",
        "torch.distributed.rendezvous",
        "Has torch's store listen on the address that it is reached at.",
        "that port is open on every interface",
        on_import=network.bind_store,
    ),
    Patch(
        "adapter_loads",
        "vllm.v1.engine.async_llm",
        "Makes each load of an adapter a version of its own, and fails requests for a lost one.",
        "an engine with LoRA cannot start",
    ),
    Patch(
        "adapter_versions",
        "vllm.lora.request",
        "Lets two versions of an adapter share a batch.",
        "loading an adapter again while it is in use can kill the engine",
        on_import=lora.tell_versions_apart,
    ),
    Patch(
        "lost_adapters",
        "vllm.lora.worker_manager",
        "Marks an evicted adapter that cannot be read again as it was, and goes on.",
        "a request for an evicted adapter whose files have gone kills the engine",
        on_import=lora.survive_lost_files,
    ),
    Patch(
        "head_without_lora",
        "vllm.v1.worker.gpu.spec_decode.speculator",
        _PLAIN_LAYERS,
        _HEAD_DIES,
        on_import=lora.share_plain_layers("DraftModelSpeculator"),
    ),
    Patch(
        "whole_adapters",
        "vllm.lora.model_manager",
        "Refuses an adapter whose weights for the embeddings or the output layer would be ignored.",
        "such an adapter is served in part, and gives other answers than it was trained to",
        since("0.35"),
        on_import=lora.refuse_in_part,
    ),
    Patch(
        "suffix_memory",
        "vllm.v1.worker.gpu.spec_decode.suffix.speculator",
        _SUFFIX,
        _FLATTERED,
        since("0.35"),
        on_import=suffix.patch_built_in,
        keeps_apart=True,
    ),
    Patch(
        "torch_add_ons",
        "torchvision",
        "Hides CUDA builds of torchvision, torchaudio and torchcodec from a CPU build of torch.",
        "vLLM cannot be imported beside them",
        at_start=installed.hide_mismatched_add_ons,
    ),
    Patch(
        "inspect_in_place",
        "vllm.model_executor.models.registry",
        "On a CPU, inspects a model's class with no second interpreter.",
        "a model's first start imports vLLM once more",
    ),
    Patch(
        "fork_engine_core",
        "vllm.platforms.cpu",
        "On a CPU, forks EngineCore in place of starting a new interpreter.",
        "every start imports vLLM once more",
    ),
    Patch(
        "triton_interpreter",
        "triton.runtime.interpreter",
        "With `DRAFTGATE_TRITON_INTERPRETER=1`, runs Model Runner V2 on a CPU, for tests.",
        "Model Runner V2 needs a GPU",
        wanted=lambda: interpreter_requested() and installed.is_cpu_build(),
        at_start=triton_interpreter.enable,
    ),
    Patch(
        "drafter_switch_v1",
        "vllm.v1.worker.gpu_model_runner",
        f"{_SKIPPING} For Model Runner V1.",
        _UNSKIPPED,
        _V032,
        on_import=drafter_switch.patch_v1,
    ),
    Patch(
        "earlier_tokens_sent_v1",
        "vllm.v1.core.sched.output",
        "Sends a continued request's earlier tokens to Model Runner V1.",
        _BREAKS_OFF,
        on_import=continuation.send_outputs_v1,
        continues=True,
    ),
    Patch(
        "earlier_tokens_v1",
        "vllm.v1.worker.gpu_model_runner",
        "Takes them as its output, and moves its seed's generator past them.",
        _BREAKS_OFF,
        _V032,
        on_import=continuation.take_outputs_v1,
        continues=True,
    ),
    Patch(
        "seeds_v1",
        "vllm.v1.sample.rejection_sampler",
        f"{_SEEDS} For Model Runner V1.",
        _UNREPEATABLE,
        _V032,
        on_import=seeds_v1.patch_rejection,
    ),
    Patch(
        "seeds_long_prompts",
        "vllm.v1.worker.gpu_model_runner",
        "Draws nothing for a seeded request until its whole prompt is computed.",
        "on a CPU, a seeded prompt that takes more than one step kills the engine",
        _V032,
        on_import=seeds_v1.patch_runner,
    ),
    Patch(
        "logit_processors",
        "vllm.v1.sample.logits_processor",
        "Builds the processors for `logit_bias` and `min_p` beside a drafter.",
        _REFUSED,
        _V032,
        on_import=processors.build_all,
    ),
    Patch(
        "logit_processors_drafts",
        "vllm.v1.sample.rejection_sampler",
        "Applies those two to drafts, and counts drafts towards `min_tokens`.",
        f"{_REFUSED}, and an answer can run past the end that `min_tokens` allows",
        _V032,
        on_import=processors.apply_to_drafts,
    ),
    Patch(
        "min_tokens_async",
        "vllm.v1.worker.gpu_input_batch",
        "Under async scheduling, counts only accepted drafts towards `min_tokens`.",
        "an answer can end before `min_tokens` beside a drafter",
        _V032,
        on_import=processors.count_accepted,
    ),
    Patch(
        "logit_processors_allowed",
        "vllm.sampling_params",
        "Stops refusing those two beside a drafter.",
        _REFUSED,
        _V032,
        on_import=processors.lift_refusal,
    ),
    Patch(
        "head_without_lora_v1",
        "vllm.v1.spec_decode.llm_base_proposer",
        f"{_PLAIN_LAYERS} For Model Runner V1.",
        _HEAD_DIES,
        _V032,
        on_import=lora.share_plain_layers("SpecDecodeBaseProposer"),
    ),
    Patch(
        "prompt_adapters",
        "vllm.v1.worker.gpu.sample.prompt_logprob",
        _OWN_LAYER,
        _OTHERS_LAYER,
        _V032,
        on_import=lora_logits.score_prompts,
    ),
    Patch(
        "prompt_adapters_v1",
        "vllm.v1.worker.gpu_model_runner",
        f"{_OWN_LAYER} For Model Runner V1.",
        _OTHERS_LAYER,
        _V032,
        on_import=lora_logits.score_prompts_v1,
    ),
    Patch(
        "draft_adapters",
        "vllm.v1.worker.gpu.model_runner",
        "Verifies each draft with the output layer of its own request's adapter.",
        "beside a drafter, an adapter that changes the output layer can change others' answers",
        _V032,
        on_import=lora_logits.verify_drafts,
    ),
    Patch(
        "base_rows",
        "vllm.lora.ops.torch_ops.lora_ops",
        "On a CPU, keeps adapters off the rows of a batch that ask for none.",
        "an adapter can answer a request for the base model",
        _V032,
        on_import=lora.mask_base_rows,
    ),
    Patch(
        "sampler_settings",
        "vllm.v1.sample.rejection_sampler",
        "On a CPU without Triton, gives drafts their sampling settings (vLLM issue 55005).",
        "a drafter garbles any text that is sampled above temperature 0",
        _V032,
        on_import=sampler.expand_in_torch,
    ),
    Patch(
        "sampler_empty_step",
        "vllm.v1.sample.rejection_sampler",
        "Applies no sampling settings in a step with no draft tokens.",
        "`top_k` kills an engine that has a drafter",
        _V032,
        on_import=sampler.pass_empty_steps,
    ),
    Patch(
        "rank_in_blocks",
        "vllm.v1.sample.ops.logprobs",
        "Where nothing is compiled, ranks a prompt's logprobs a few rows at a time.",
        "`prompt_logprobs` takes 9 bytes for each logit of the prompt at once",
        _V032,
        wanted=lambda: os.environ.get(sampler.UNCOMPILED) == "1",
        on_import=sampler.rank_in_blocks,
    ),
    Patch(
        "named_logprobs_batch",
        "vllm.v1.sample.sampler",
        "Keeps one request's `logprob_token_ids` to that request.",
        "that field replaces the logprobs of the other requests in the batch",
        _V032,
        on_import=named_logprobs.patch_sampler_v1,
    ),
    Patch(
        "named_logprobs_v1",
        "vllm.v1.sample.rejection_sampler",
        "Honours `logprob_token_ids` beside a drafter, under Model Runner V1.",
        "that field kills an engine that has a drafter",
        _V032,
        on_import=named_logprobs.patch_rejection_v1,
    ),
    Patch(
        "named_logprobs_v2",
        "vllm.v1.worker.gpu.spec_decode.rejection_sampler",
        "Honours `logprob_token_ids` beside a drafter, under Model Runner V2.",
        "that field gets a 500 from an engine that has a drafter",
        _V032,
        on_import=named_logprobs.patch_rejection_v2,
    ),
    Patch(
        "suffix_memory_arctic",
        "arctic_inference.suffix_decoding",
        _SUFFIX,
        _FLATTERED,
        _V032,
        wanted=lambda: bool(importlib.util.find_spec("arctic_inference")),
        on_import=suffix.patch_arctic,
        keeps_apart=True,
    ),
)

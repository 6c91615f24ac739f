"""The parts of vLLM that are no public interface, and that `draftgate.engine` reads.

Each row is a module or a class, its names, and the versions in which we need them.
"""

from draftgate.config.vllm.versions import NAMES, since

ALL, V032, LATER = NAMES, ("0.32",), since("0.35")
SCHED, CORE, V2 = "v1.core.sched", "v1.core", "v1.worker.gpu"
PROCESSORS = "v1.sample.logits_processor"
LINEAR = "model_executor.layers.linear"
ANTHROPIC = "entrypoints.anthropic.serving"
EXAMPLE = "distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector"

ROWS = [
    # The scheduler
    (
        f"{SCHED}.scheduler:Scheduler",
        """add_request schedule update_from_output dynamic_sd_lookup num_spec_tokens running
        requests vllm_config kv_cache_manager spec_decode_metrics_level""",
        ALL,
    ),
    (f"{SCHED}.scheduler", "Scheduler", ALL),
    (
        f"{SCHED}.output:SchedulerOutput",
        """num_scheduled_tokens total_num_scheduled_tokens scheduled_spec_decode_tokens
        scheduled_cached_reqs scheduled_new_reqs finished_req_ids num_spec_tokens_to_schedule""",
        ALL,
    ),
    (f"{SCHED}.output:CachedRequestData", "req_ids num_output_tokens", ALL),
    (f"{SCHED}.output:CachedRequestData", "resumed_req_ids", V032),
    (
        "v1.request:Request",
        """request_id num_computed_tokens num_prompt_tokens sampling_params spec_token_ids
        spec_decode_metrics""",
        ALL,
    ),
    ("sampling_params:SamplingParams", "extra_args stop", ALL),
    ("v1.outputs:ModelRunnerOutput", "req_ids sampled_token_ids", ALL),
    ("v1.engine:EngineCoreOutputs", "outputs", ALL),
    ("v1.engine:EngineCoreOutput", "request_id spec_decode_metrics", ALL),
    ("v1.engine.core:EngineCore", "scheduler", ALL),
    ("v1.engine.core_client:AsyncMPClient", "call_utility_all_async", ALL),
    ("v1.engine.async_llm:AsyncLLM", "engine_core vllm_config output_processor errored", ALL),
    ("v1.engine.output_processor:OutputProcessor", "get_num_unfinished_requests", ALL),
    # The KV cache
    (
        f"{CORE}.kv_cache_manager:KVCacheManager",
        "block_pool coordinator evict_blocks get_computed_blocks",
        ALL,
    ),
    (f"{CORE}.kv_cache_manager:KVCacheBlocks", "blocks", ALL),
    (f"{CORE}.kv_cache_coordinator:KVCacheCoordinator", "single_type_managers", ALL),
    (
        f"{CORE}.single_type_kv_cache_manager:SingleTypeKVCacheManager",
        "req_to_blocks block_size",
        ALL,
    ),
    (f"{CORE}.block_pool:BlockPool", "get_new_blocks get_num_free_blocks", ALL),
    (f"{CORE}.kv_cache_utils:KVCacheBlock", "block_id is_null ref_cnt", ALL),
    # Statistics
    (
        "v1.metrics.stats:IterationStats",
        """num_generation_tokens inter_token_latencies_iter time_to_first_tokens_iter
        finished_requests""",
        ALL,
    ),
    ("v1.metrics.stats:SchedulerStats", "kv_cache_usage spec_decoding_stats", ALL),
    (
        "v1.spec_decode.metrics:SpecDecodingStats",
        """num_drafts num_draft_tokens num_draft_tokens_per_pos num_accepted_tokens
        num_accepted_tokens_per_pos""",
        ALL,
    ),
    (
        "v1.spec_decode.metrics:SpecDecodingStats",
        "num_verified_tokens num_verified_tokens_per_pos",
        LATER,
    ),
    # The config
    (
        "config:VllmConfig",
        """speculative_config parallel_config scheduler_config compilation_config model_config
        kv_transfer_config num_speculative_tokens performance_mode try_verify_and_update_config""",
        ALL,
    ),
    ("config:VllmConfig", "use_v2_model_runner _get_v1_model_runner_unsupported_features", V032),
    ("config:VllmConfig", "_set_cudagraph_sizes get_decode_cudagraph_query_lens", LATER),
    ("config.vllm", "VllmConfig", ALL),
    (
        "config:SpeculativeConfig",
        """method num_speculative_tokens num_speculative_tokens_per_batch_size parallel_drafting
        uses_dynamic_speculative_decoding""",
        ALL,
    ),
    ("config:SpeculativeConfig", "use_eagle uses_draft_model", V032),
    ("config:SpeculativeConfig", "speculator_config suffix_decoding_corpus_tokens", LATER),
    (f"{V2}.spec_decode.dflash.config:DFlashSpeculatorConfig", "num_query_tokens", LATER),
    ("config:ParallelConfig", "pipeline_parallel_size distributed_executor_backend", ALL),
    ("config:SchedulerConfig", "async_scheduling", ALL),
    ("config:ModelConfig", "hf_config hf_text_config is_moe config_updated", ALL),
    ("config:KVTransferConfig", "kv_connector_extra_config", ALL),
    (
        "config:CompilationConfig",
        """cudagraph_capture_sizes max_cudagraph_capture_size decode_cudagraph_capture_request_sizes
        prefill_cudagraph_capture_token_sizes max_decode_cudagraph_capture_tokens""",
        LATER,
    ),
    (
        "config.compilation",
        "decode_cudagraph_capture_max_tokens decode_cudagraph_capture_shapes",
        LATER,
    ),
    ("platforms:Platform", "is_cpu support_static_graph_mode", ALL),
    ("platforms:Platform", "uses_standalone_cpu_model_runner", LATER),
    ("platforms:Platform", "get_decode_cudagraph_capture_grid", LATER),
    (
        "engine.arg_utils:AsyncEngineArgs",
        """from_cli_args create_model_config enforce_eager scheduler_cls max_num_seqs nnodes
        data_parallel_size data_parallel_size_local data_parallel_backend""",
        ALL,
    ),
    ("engine.arg_utils:AsyncEngineArgs", "monokernel", LATER),
    ("model_executor.models.registry", "_run_in_subprocess", ALL),
    # Model Runner V2
    (f"{V2}.model_runner", "GPUModelRunner", ALL),
    (
        f"{V2}.model_runner:GPUModelRunner",
        "execute_model sample_tokens speculator speculative_config req_states device",
        ALL,
    ),
    (f"{V2}.states:RequestState", "draft_tokens", ALL),
    (f"{V2}.input_batch:InputBatch", "num_reqs", ALL),
    (f"{V2}.spec_decode.speculator:DraftModelSpeculator", "propose model", ALL),
    (f"{V2}.async_utils:AsyncOutput", "model_runner_output", ALL),
    (f"{V2}.async_utils:AsyncKVChecksumOutput", "output", since("0.36")),
    (f"{V2}.spec_decode.suffix.speculator", "SuffixSpeculator", LATER),
    (
        f"{V2}.spec_decode.suffix.speculator:SuffixSpeculator",
        "add_request on_requests_finished reset_state",
        LATER,
    ),
    ("model_executor.layers.attention:Attention", "kv_sharing_target_layer_name", ALL),
    (f"{V2}.input_batch:InputBatch", "idx_mapping_np expanded_idx_mapping", V032),
    (f"{V2}.spec_decode.rejection_sampler", "RejectionSampler compute_topk_scores", V032),
    (f"{V2}.spec_decode.rejection_sampler:RejectionSampler", "_verify_in_chunks sampler", V032),
    (f"{V2}.sample.sampler:Sampler", "get_logprobs_dims logprob_token_ids_state", V032),
    # Model Runner V1
    (
        "v1.worker.gpu_model_runner:GPUModelRunner",
        """execute_model sample_tokens drafter propose_draft_token_ids use_async_scheduling requests
        input_batch sampler query_start_loc discard_request_mask _calc_spec_decode_metadata _sample
        _copy_valid_sampled_token_count""",
        V032,
    ),
    ("v1.worker.gpu_model_runner:AsyncGPUModelRunnerOutput", "_model_runner_output", V032),
    (
        "v1.worker.gpu_input_batch:InputBatch",
        """sampling_metadata update_async_output_token_ids _make_sampling_metadata
        logitsprocs_need_output_token_ids""",
        V032,
    ),
    ("v1.spec_decode.eagle:EagleProposer", "prepare_next_token_ids_padded model", V032),
    ("v1.spec_decode.metadata:SpecDecodeMetadata", "logits_indices num_draft_tokens", V032),
    ("v1.utils:CpuGpuBuffer", "gpu", V032),
    ("v1.outputs:LogprobsTensors", "logprobs logprob_token_ids", V032),
    ("v1.sample.metadata:SamplingMetadata", "logprob_token_ids max_num_logprobs", V032),
    ("v1.sample.sampler", "Sampler", V032),
    ("v1.sample.sampler:Sampler", "forward gather_logprobs gather_specific_token_logprobs", V032),
    ("v1.sample.rejection_sampler", "expand_batch_to_tokens apply_sampling_constraints", V032),
    ("v1.sample.ops.logprobs", "batched_count_greater_than", V032),
    # Seeds and logit processors
    (f"{V2}.spec_decode.rejection_sampler", "RejectionSampler rejection_sample", ALL),
    (
        f"{V2}.spec_decode.rejection_sampler:RejectionSampler",
        "_verify sampler synthetic_conditional_rates watermark_key",
        ALL,
    ),
    (f"{V2}.spec_decode.rejection_sampler:RejectionSampler", "fly_window_size", LATER),
    (f"{V2}.sample.sampler:Sampler", "sampling_states", ALL),
    (f"{V2}.sample.states:SamplingStates", "any_explicit_seed", ALL),
    ("v1.sample.rejection_sampler", "rejection_sample apply_top_k_top_p", V032),
    (
        "v1.sample.rejection_sampler:RejectionSampler",
        "synthetic_mode apply_logits_processors",
        V032,
    ),
    ("v1.sample.sampler:Sampler", "topk_topp_sampler", V032),
    ("v1.sample.metadata:SamplingMetadata", "generators logitsprocs all_greedy temperature", V032),
    ("v1.spec_decode.metadata:SpecDecodeMetadata", "cu_num_draft_tokens", V032),
    ("v1.utils:CpuGpuBuffer", "np", V032),
    (PROCESSORS, "build_logitsprocs BUILTIN_LOGITS_PROCESSORS LogitsProcessors", V032),
    (f"{PROCESSORS}.builtin:LogitBiasLogitsProcessor", "biases apply", V032),
    (f"{PROCESSORS}.builtin:MinPLogitsProcessor", "min_p min_p_count", V032),
    (
        f"{PROCESSORS}.builtin:MinTokensLogitsProcessor",
        "min_toks add_request update_state apply_with_spec_decode",
        V032,
    ),
    ("sampling_params", "SamplingParams BeamSearchParams", ALL),
    ("sampling_params:SamplingParams", "_validate_spec_decode logit_bias", V032),
    ("sampling_params:BeamSearchParams", "configure_logprobs", LATER),
    ("config:VllmConfig", "_limit_max_model_len_to_draft", LATER),
    ("config:SpeculativeConfig", "draft_model_config max_model_len", ALL),
    ("config.speculative", "_rope_only_sizes_cache", LATER),
    # Adapters and stored responses
    ("lora.request", "LoRARequest", ALL),
    ("lora.request:LoRARequest", "lora_name lora_int_id lora_path load_inplace", ALL),
    ("lora.worker_manager", "LRUCacheWorkerLoRAManager", ALL),
    (
        "lora.worker_manager:LRUCacheWorkerLoRAManager",
        """_load_adapter _apply_adapters _adapter_manager add_adapter add_dummy_lora
        dummy_lora_cache get_dummy_lora_warmup_rank""",
        ALL,
    ),
    ("lora.model_manager:LRUCacheLoRAModelManager", "capacity remove_oldest_adapter", ALL),
    ("lora.layers:VocabParallelEmbeddingWithLoRA", "base_layer", ALL),
    ("lora.layers", "LogitsProcessorWithLoRA", V032),
    ("lora.layers:BaseLayerWithLoRA", "punica_wrapper", V032),
    ("model_executor.models.qwen3:Qwen3ForCausalLM", "compute_logits", V032),
    ("config.lora:LoRAConfig", "validate_prompt_logprobs", LATER),
    ("lora.model_manager", "LoRAModelManager", LATER),
    (
        "lora.model_manager:LoRAModelManager",
        "warn_disabled_embedding_modules disabled_embedding_modules",
        LATER,
    ),
    ("lora.lora_model:LoRAModel", "loras", LATER),
    ("lora.punica_wrapper.punica_gpu:PunicaWrapperGPU", "token_lora_indices add_lora_logits", V032),
    (
        f"{V2}.sample.prompt_logprob:PromptLogprobsWorker",
        "compute_prompt_logprobs compute_prompt_token_id_logprobs",
        V032,
    ),
    (f"{V2}.lora_utils:LoraState", "make_lora_inputs", V032),
    (f"{V2}.model_runner", "LoraState", V032),
    (f"{V2}.model_runner:GPUModelRunner", "prepare_inputs lora_state", V032),
    (f"{V2}.input_batch:InputBatch", "cu_num_logits_np", V032),
    (
        "v1.worker.gpu_model_runner:GPUModelRunner",
        "_get_prompt_logprobs_dict num_prompt_logprobs lora_config",
        V032,
    ),
    ("lora.ops.torch_ops.lora_ops", "bgmv_expand bgmv_expand_slice", ALL),
    (f"{V2}.spec_decode.speculator:DraftModelSpeculator", "load_model", ALL),
    ("v1.engine.async_llm:AsyncLLM", "add_lora generate encode", ALL),
    ("v1.engine.core_client:DPLBAsyncMPClient", "reqs_in_flight", ALL),
    ("entrypoints.openai.models.serving:OpenAIServingModels", "base_model_paths", ALL),
    (
        "entrypoints.openai.responses.serving:OpenAIServingResponses",
        "enable_store response_store msg_store event_store background_tasks",
        ALL,
    ),
    ("entrypoints.openai.responses.protocol:ResponsesResponse", "status", ALL),
    ("entrypoints.openai.models.serving:OpenAIServingModels", "is_base_model", ALL),
    (
        "entrypoints.openai.responses.serving:OpenAIServingResponses",
        """models create_error_response retrieve_responses responses_stream_generator
        responses_background_stream_generator""",
        ALL,
    ),
    # Tenants
    ("v1.engine.async_llm:AsyncLLM", "input_processor", ALL),
    ("v1.engine.input_processor:InputProcessor", "assign_request_id", ALL),
    ("v1.engine:EngineCoreRequest", "request_id cache_salt mm_features", ALL),
    ("multimodal.inputs:MultiModalFeatureSpec", "identifier mm_hash", ALL),
    ("multimodal.processing.inputs:ProcessorInputs", "get_mm_hashes", ALL),
    ("v1.engine.output_processor:OutputProcessor", "request_states", ALL),
    (
        "v1.engine.output_processor:RequestState",
        "request_index prompt_len prompt_token_ids external_req_id",
        ALL,
    ),
    ("v1.engine:EngineCoreOutput", "new_token_ids pooling_output", ALL),
    ("connections:HTTPConnection", "get_bytes async_get_bytes get_async_client", ALL),
    (
        "config:ModelConfig",
        "is_hybrid use_mla attention_chunk_size get_sliding_window",
        ALL,
    ),
    ("config:SchedulerConfig", "disable_hybrid_kv_cache_manager", ALL),
    # Lookup and predictions
    (f"{SCHED}.scheduler:Scheduler", "update_draft_token_ids max_num_scheduled_tokens", ALL),
    ("v1.request:Request", "all_token_ids num_tokens is_prefill_chunk", ALL),
    ("v1.outputs:DraftTokenIds", "req_ids draft_token_ids", ALL),
    ("v1.engine:EngineCoreOutput", "trace_headers", ALL),
    ("config:VllmConfig", "watermark_config", ALL),
    ("config:ParallelConfig", "prefill_context_parallel_size", ALL),
    ("config:ModelConfig", "get_vocab_size", ALL),
    (f"{V2}.model_runner", "RequestState AsyncOutput", ALL),
    (f"{V2}.model_runner:GPUModelRunner", "execute_model_state vocab_size", ALL),
    (f"{V2}.states:RequestState", "last_sampled_tokens total_len", ALL),
    (f"{V2}.input_batch:InputBatch", "idx_mapping", ALL),
    (f"{V2}.spec_decode.ngram.speculator:NgramGPUSpeculator", "scratch max_model_len", ALL),
    ("v1.attention.backend:CommonAttentionMetadata", "seq_lens", V032),
    ("renderers:BaseRenderer", "tokenizer tokenize_prompt_async", ALL),
    # Continued streams
    ("v1.engine.async_llm:AsyncLLM", "renderer", ALL),
    ("v1.engine.output_processor:OutputProcessor", "_finish_request", ALL),
    (
        "v1.engine.output_processor:RequestState",
        "detokenizer logprobs_processor parent_req sent_tokens_offset",
        ALL,
    ),
    ("v1.engine.parallel_sampling:ParentRequest", "child_requests", ALL),
    ("v1.engine.detokenizer:IncrementalDetokenizer", "update get_next_output_text", ALL),
    ("v1.request:Request", "append_output_token_ids from_engine_core_request prefill_stats", ALL),
    ("v1.structured_output:StructuredOutputManager", "grammar_bitmask accept_tokens", ALL),
    ("outputs:RequestOutput", "finished num_cached_tokens num_cache_creation_tokens", ALL),
    ("logprobs:Logprob", "logprob rank decoded_token", ALL),
    ("sampling_params:SamplingParams", "n seed max_tokens output_kind prompt_logprobs", ALL),
    ("config:VllmConfig", "load_config", ALL),
    ("config:LoadConfig", "load_format", ALL),
    ("config:ModelConfig", "hf_overrides quantization revision", ALL),
    ("entrypoints.openai.responses.serving:OpenAIServingResponses", "tool_server", ALL),
    # Hidden states
    (EXAMPLE, "ExampleHiddenStatesConnector extract_from_kv_cache", ALL),
    (
        f"{EXAMPLE}:ExampleHiddenStatesConnector",
        """request_finished use_lock _submit_async_write _kv_transfer_config _pending_saves
        _kv_cache _req_copy_events _is_tp_rank_zero _block_size""",
        ALL,
    ),
    (f"{EXAMPLE}:PendingSave", "req_id filename token_ids block_ids", ALL),
    ("config:ParallelConfig", "worker_extension_cls data_parallel_index", ALL),
    ("distributed", "get_tensor_model_parallel_rank tensor_model_parallel_all_gather", ALL),
    ("model_executor.layers.vocab_parallel_embedding:ParallelLMHead", "quant_method tp_size", ALL),
    # Revisions of a head
    ("v1.engine.core:EngineCore", "collective_rpc is_sleeping", ALL),
    (f"{CORE}.block_pool:BlockPool", "num_gpu_blocks", ALL),
    (f"{V2}.model_runner:GPUModelRunner", "get_draft_model get_model", ALL),
    ("v1.worker.gpu_model_runner:GPUModelRunner", "get_draft_model get_model", V032),
    (f"{LINEAR}:UnquantizedLinearMethod", "create_weights process_weights_after_loading", ALL),
    (f"{LINEAR}:RowParallelLinear", "output_partition_sizes update_param_tp_status", ALL),
    ("model_executor.models.qwen3_dflash:DFlashQwen3ForCausalLM", "_read_mask_embedding", ALL),
    # Replay
    ("entrypoints.launchers.render.app_state", "init_render_app_state", ALL),
    (f"{ANTHROPIC}:AnthropicServingMessages", "_should_merge_inline_system", ALL),
    (f"{ANTHROPIC}:AnthropicServingMessages", "_probe_disabled_thinking_effort", V032),
    (f"{ANTHROPIC}:DisabledThinkingEffortResolver", "_probe", LATER),
]

NOT_VLLMS = """all any arguments args bind contiguous diff exception exc_info functional isfinite
    kwargs levelno long masked_fill model_dump_json model_type modules new_empty new_full new_zeros
    pad parameters repeat_interleave search shape to type _replace draftgate_switch AsyncEngineArgs
    SuffixDecodingCache cached_requests evict_cached_response start_request amax clamp clone
    cumprod dtype log masked_fill_ named_children sum tolist max_position_embeddings rope_parameters
    build_middleware_stack middleware_stack state openai_serving_responses dump getvalue reset
    warning draftgate_round draftgate_shared draftgate_visit hexdigest model_dump
    wait Decoder Encoder _commit_hash aclose bool choices clamp_ co_name co_varnames decode
    draftgate_earlier draftgate_fits draftgate_prediction expand f_back f_code get_offset get_vocab
    index_fill_ index_put int model_copy openai_serving_completion prediction set_offset tobytes
    total layer_types num_hidden_layers T draftgate_row_starts enter_context storage_offset
    stride"""
"""Of torch, pydantic, transformers, arctic-inference, the standard library, or our own."""

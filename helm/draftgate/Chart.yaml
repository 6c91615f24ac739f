apiVersion: v2
name: draftgate
description: An OpenAI-compatible server over vLLM that selects, checks and tunes speculative decoding
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
keywords: [vllm, speculative-decoding, rocm, llm]

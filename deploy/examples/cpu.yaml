# Two small models on one port, on a CPU: draftgate serve --config deploy/examples/cpu.yaml
models:
  small:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    drafter: ngram
  larger:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    drafters:
      lookup: {method: ngram}
      little-sibling: {model: HuggingFaceTB/SmolLM2-135M-Instruct}

"""Every change that draftgate makes to vLLM. `table` lists them, and `hooks` applies them."""

"""How vLLM and SGLang load an MTP head from its model's files."""

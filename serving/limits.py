"""What one request may ask for, beside the limits of `SamplingParams`. docs/limits.md lists all."""

MAX_BODY_BYTES = 8 * 2**20
MAX_NESTING = 64
MAX_MESSAGES = 4096
MAX_TOOLS = 256
MAX_GRAMMAR_CHARS = 256 * 2**10
MAX_PROMPT_LOGPROBS = 2**20  # entries in one HTTP reply, over all its prompts and choices
MAX_TOKENIZE_TOKENS = 2**17  # for /tokenize and /detokenize, if max_model_len is smaller

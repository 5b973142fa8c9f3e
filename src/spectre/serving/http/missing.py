"""What to use in place of a route that OpenAI, Anthropic or vLLM has, and this server lacks."""

import re

_ROUTES = (
    "The routes that generate are /v1/chat/completions, /v1/completions, /v1/responses and "
    "/v1/messages, and /openapi.json lists the rest"
)
# The first pattern that matches the start of a path gives the advice.
_ADVICE = {
    r"/v1/v1/": "Anthropic's clients add /v1 themselves, so leave it out of the base URL",
    r"/(chat/completions|completions|responses|messages|models)\b": (
        "End the client's base URL with /v1"
    ),
    r"(/v[12])?/(embed|pooling|classify|score|rerank|moderations)": (
        "This server only generates text. Serve an embedding or scoring model with `vllm serve`"
    ),
    r"/v1/(audio|images|videos|realtime)": (
        "This server reads and writes only text. Serve such a model with `vllm serve`"
    ),
    r"/v1/(batches|files|uploads|messages/batches|chat/completions/batch)": (
        "Send the requests at once and they are batched, or use `spectre run-batch` with no server"
    ),
    r"/v1/(conversations|threads|assistants)": "Use /v1/responses, with previous_response_id",
    r"/v1/responses/[^/]+/cancel": "Close a request's connection to cancel it",
    r"/v1/responses/[^/]+/input_items": "Only a response is returned, by GET /v1/responses/ID",
    r"/v1/responses/compact": "Ask /v1/responses for a summary, and send that as the input",
    r"/v1/complete$": "Use /v1/messages",
    r"/(generate|invocations|inference)": "Use /v1/completions or /v1/chat/completions",
    r"/v1/(tokenize|detokenize)|/tokenizer_info": "Use /tokenize and /detokenize",
    r"/v1/(un)?load_lora_adapter": "Merge the adapter into the model, or pass --engine vllm",
    r"/(load|server_info)$": "Use /metrics",
    r"/(healthz|ready|readyz|livez|v1/health)$": "Use /health",
    r"/reset_prefix_cache": "A request with a new cache_salt finds nothing in the prefix cache",
    r"/lending$": "Only a server that was started with --lend has this route",
    r"/(policy|drafters)$": "Only a server that speculates has this route",
}


def advice_for(path: str) -> str:
    return next((advice for start, advice in _ADVICE.items() if re.match(start, path)), _ROUTES)

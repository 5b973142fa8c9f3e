"""What one request may ask for. Each is well above real use, and docs/api.md states them all."""

BODY_BYTES = 8 << 20
DEPTH = 100  # of arrays and objects in a body
CONTAINERS = 200_000  # arrays and objects in a body
MESSAGES = 16_384
N = 128
CHOICES = 1024  # prompts times n
TOKENS = 1 << 22  # prompt tokens times n, and times the logprobs of each if they are echoed
STOPS = 64
STOP_LENGTH = 1024
STOP_TOKENS = 256
BIASES = 4096
SCHEMA_BYTES = 256 << 10
TOOLS = 512
TOOL_BYTES = 1 << 20

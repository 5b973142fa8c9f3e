"""What one request may ask for. docs/api.md states them all."""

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
SALT_LENGTH = 1024
BIASES = 4096
SCHEMA_BYTES = 256 << 10  # also of a regex, a grammar or a list of choices
OPTIONS = 4096  # in the list of a structured_outputs.choice
TOOLS = 512
TOOL_GRAMMARS = 8  # tools with a Lark grammar, each of which has its own COMPILE_SECONDS
TOOL_BYTES = 1 << 20
OPTIONAL_PROPERTIES = 1000  # in a row, in one object of a schema
COMPILE_SECONDS = 0.7  # of CPU time, for all the schemas of a request
RENDER_SECONDS = 30  # of CPU time, for the chat template to render a conversation
RENDERED_CHARACTERS = 4 * BODY_BYTES
METADATA = 64  # entries, which a response repeats
STORE_BYTES = 256 << 20  # of stored responses, split evenly among the API keys
HEAD_BYTES = 64 << 10  # of a request's line and headers

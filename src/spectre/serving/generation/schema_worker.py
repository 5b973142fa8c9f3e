"""A script that compiles grammars on trial, in a process that a costly one can only end.

Each line of input is a number of CPU seconds and a list of grammars. For each grammar it writes a
line with llguidance's error, or with an empty string.
"""

import json
import resource
import signal
import sys

from llguidance import LLMatcher, LLTokenizer

MEMORY_BYTES = 1 << 30


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    memory = MEMORY_BYTES if hard == resource.RLIM_INFINITY else min(MEMORY_BYTES, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (memory, hard))
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        seconds, grammars = json.loads(line)
        # This timer counts CPU time, so a busy host refuses no more schemas than an idle one.
        # Its signal has no handler, and so ends the process even inside llguidance's Rust code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        for grammar in grammars:
            print(json.dumps(LLMatcher(tokenizer, grammar, log_level=0).get_error()), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()

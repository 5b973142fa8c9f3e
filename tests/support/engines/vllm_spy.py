"""A worker extension that logs each step which is prepared before its branches have come."""

from triton.runtime.autotuner import Autotuner

from spectre.integrations.adapter import Adapter

stock_receive = Adapter.receive


def receive(*args):
    proposed = stock_receive(*args)
    if any((o.branches.starts >= 0).any() for o in proposed.proposal.offers if o.awaited):
        print("Late branches", flush=True)
    return proposed


class Extension:
    pass


Adapter.receive = receive
# vLLM would take minutes to tune its kernels for recurrent state, and no test needs their speed.
Autotuner.prune_configs = lambda tuner, _: tuner.configs[:1]

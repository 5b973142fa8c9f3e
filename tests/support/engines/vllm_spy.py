"""A worker extension that logs each step which is prepared before its branches have come."""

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

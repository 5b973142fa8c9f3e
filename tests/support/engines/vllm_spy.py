"""A worker extension that logs each step which is prepared before its branches have come."""

from spectre.integrations.adapter import Adapter

stock_receive = Adapter.receive


def receive(*args):
    proposed = stock_receive(*args)
    if (proposed.proposal.offers[0].branches.starts >= 0).any():
        print("Late branches", flush=True)
    return proposed


class Extension:
    pass


Adapter.receive = receive

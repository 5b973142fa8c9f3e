"""Assembles an engine and its links from the settings."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

from spectre.engine import sequence as sequences
from spectre.engine.device.cores import SharedCores
from spectre.engine.device.interface import Device
from spectre.engine.device.loading import load_runners
from spectre.engine.device.passes import Passes
from spectre.engine.device.runner import Runner
from spectre.engine.device.warmup import warm_up
from spectre.engine.engine import Engine
from spectre.engine.lending.private import PrivateLink
from spectre.engine.proposers.draft_model import DraftModel
from spectre.engine.proposers.head import DraftHead
from spectre.engine.schedule.pages import PagePool
from spectre.link import address
from spectre.link.drafter import DrafterLink, Listener
from spectre.link.keys import load_key
from spectre.link.resolver import Resolver
from spectre.link.sockets import Link
from spectre.link.target import TargetLink
from spectre.models.checkpoint import Checkpoint
from spectre.models.codecs import lent_tokenizers
from spectre.models.files import HubAccess
from spectre.models.tokenizer import open_tokenizer
from spectre.protocol import messages as wire
from spectre.settings import PolicyName, Settings
from spectre.speculation.drafter.lender import Lender, Terms
from spectre.speculation.drafter.pairing import LentTokenizer
from spectre.speculation.journal import WARM_UP, Round
from spectre.speculation.policy import POLICIES
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import Stepping
from spectre.speculation.policy.plan import Policy
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.proposer import Proposer
from spectre.speculation.requests import Requests, Size
from spectre.speculation.speculator import Speculator

log = logging.getLogger(__name__)

Connect = Callable[[Speculator | None, Lender | None], Sequence[Link]]


class OtherTokenizers(NamedTuple):
    """Those that the model lends to beside its own, and those that its draft model does."""

    lent: list[LentTokenizer]
    private: list[LentTokenizer]

    @classmethod
    def load(
        cls, settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None
    ) -> "OtherTokenizers":
        lent, private = [], []
        if settings.lend:
            targets = {
                name: open_tokenizer(name, HubAccess.of(settings))
                for name in settings.lend_tokenizer
            }
            lent = lent_tokenizers(checkpoint.hello, checkpoint.tokenizer, targets)
        if draft and not wire.same_ids(checkpoint.hello, draft.hello):
            owner = {checkpoint.name: checkpoint.tokenizer}
            private = lent_tokenizers(draft.hello, draft.tokenizer, owner)
        return cls(lent, private)


def make_lender(
    settings: Settings, checkpoint: Checkpoint, runner: Device, others: Sequence[LentTokenizer]
) -> Lender:
    capacity, hello = runner.capacity, checkpoint.hello
    terms = Terms(time_share=settings.lend_time_share, kv_share=settings.lend_kv_share)
    welcome = wire.Welcome(
        hello.version, hello.model, hello.fingerprint, capacity.window,
        base_fingerprint=hello.base_fingerprint, idle=True,
        device=runner.uuid if runner.overlaps else wire.CPU,
    )  # fmt: skip
    sessions = min(settings.lend_max_sessions, capacity.lanes)
    return Lender(welcome, terms, sessions, capacity.tokens, others)


def assemble(
    settings: Settings,
    checkpoint: Checkpoint,
    runner: Device,
    cost: CostCurve | None = None,
    private: tuple[Checkpoint, Passes | Device] | None = None,
    *,
    connect: Connect = lambda speculator, lender: (),
    clock: Callable[[], float] = time.monotonic,
    make_pool: Callable[..., PagePool] = PagePool,
    policies: Mapping[PolicyName, Policy] = POLICIES,
    shares_cores: bool = False,
    others: OtherTokenizers | None = None,
    on_device: Callable[[Requests, Planning], Proposer] | None = None,
) -> Engine:
    """An engine with its roles. `connect` makes their links.

    With `shares_cores`, it runs on a CPU, and so may its peers on the same host. The planner
    gives an `on_device` proposer in place of a real draft model.
    """

    def pool_for(device: Device) -> PagePool:
        return make_pool(device.capacity, caching=settings.enable_prefix_caching)

    others = others or OtherTokenizers.load(settings, checkpoint, private[0] if private else None)
    speculator = private_link = None
    draft, drafter = private or (None, None)
    if isinstance(drafter, Passes):

        def sequence_in(lane: int) -> sequences.Sequence:
            return engine.scheduler.lanes.requests[lane].sequence

        on_device = partial(DraftModel, cast(Runner, runner), drafter, sequence_in)
    elif checkpoint.head and cast(Runner, runner).head_passes:
        on_device = partial(DraftHead, cast(Runner, runner))
    if settings.speculates or on_device:
        size = Size(runner.capacity.lanes, runner.capacity.window, runner.vocab_size)
        # A device that waits at a mailbox could not draft meanwhile, for itself or for others.
        has_mailbox = runner.has_mailbox and not (settings.lend or draft)
        stepping = Stepping(
            overlaps=runner.overlaps, has_mailbox=has_mailbox, uuid=runner.uuid,
            shares_cores=shares_cores, tree_depth=runner.capacity.tree_depth,
        )  # fmt: skip
        speculator = Speculator(
            settings, checkpoint.hello, size, cost, stepping, on_device, policies
        )
    if speculator and draft and drafter and not isinstance(drafter, Passes):
        own = dataclasses.replace(
            settings, lend_time_share=1, lend_kv_share=1, lend_max_sessions=settings.max_num_seqs
        )
        own_lender = make_lender(own, draft, drafter, others.private)
        own_engine = Engine(own, draft, drafter, pool_for(drafter), lender=own_lender, clock=clock)
        private_link = PrivateLink(speculator.drafters, own_engine)
    lender = make_lender(settings, checkpoint, runner, others.lent) if settings.lend else None
    if lender and shares_cores:
        runner = cast(Device, SharedCores(runner, lender))
    links = connect(speculator, lender)
    roles = speculator, lender, links, private_link
    engine = Engine(settings, checkpoint, runner, pool_for(runner), *roles, clock)
    for tokens, seconds in cost.measured.items() if cost else ():
        engine.rounds.append(Round(WARM_UP, seconds=seconds, tokens=tokens))
    return engine


def warm_up_both(runner: Runner, drafter: Passes | Runner | None, *, graphs: bool) -> CostCurve:
    if isinstance(drafter, Runner):
        warm_up(drafter, graphs=graphs)
    return warm_up(runner, drafter if isinstance(drafter, Passes) else None, graphs=graphs)


def build_engine(
    settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None = None
) -> Engine:
    # Whatever can fail quickly does so before the weights load.
    drafters = [address.checked(text, settings) for text in settings.drafter]
    key = load_key(settings.link_key) if settings.link_key else None
    others = OtherTokenizers.load(settings, checkpoint, draft)
    with contextlib.ExitStack() as on_failure:
        listener = None
        if settings.lend:
            listener = Listener(address.checked(settings.lend, settings), settings.link_key)
            on_failure.callback(listener.close)
        runner, draft_runner = load_runners(settings, checkpoint, draft)
        cost = warm_up_both(runner, draft_runner, graphs=not settings.enforce_eager)
        on_failure.pop_all()
    private = (draft, draft_runner) if draft and draft_runner else None

    def connect(speculator: Speculator | None, lender: Lender | None) -> list[Link]:
        links: list[Link] = []
        if lender and listener:
            links.append(DrafterLink(lender, listener))
        if speculator:  # even with no drafters, since the operator may add some
            links.append(TargetLink(speculator.drafters, Resolver(drafters), key))
        return links

    local = listener.local if listener else all(each.loopback for each in drafters)
    shares_cores = local and not runner.overlaps
    engine = assemble(
        settings, checkpoint, runner, cost, private,
        connect=connect, shares_cores=shares_cores, others=others,
    )  # fmt: skip
    model, capacity = runner.model, runner.capacity
    if model.draft_head and checkpoint.head:
        log.info("Drafting with the %s head of %s", model.draft_head.kind, checkpoint.head.name)
    log.info(
        "Loaded %s: %s on %s, window %d, KV cache of %d tokens (%.1f whole windows)",
        checkpoint.name, model.dtype, model.device, capacity.window, capacity.tokens,
        (capacity.pages - 1) / capacity.pages_to_hold(capacity.window),
    )  # fmt: skip
    return engine

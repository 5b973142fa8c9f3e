"""Assembles an engine and its links from the settings."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable

import torch

from spectre.engine.device.interface import Device
from spectre.engine.device.runner import Runner
from spectre.engine.device.sizing import choose_device, choose_dtype, plan_capacity
from spectre.engine.device.warmup import warm_up
from spectre.engine.engine import Engine
from spectre.engine.lending.private import PrivateLink
from spectre.errors import SetupError
from spectre.kernels.layout import PAGE
from spectre.link import address
from spectre.link.drafter import DrafterLink, Listener
from spectre.link.keys import load_key
from spectre.link.resolver import Resolver
from spectre.link.target import TargetLink
from spectre.models.checkpoint import Checkpoint
from spectre.models.decoder import Model
from spectre.protocol import messages as wire
from spectre.settings import Settings
from spectre.speculation.drafter.lender import Lender, Terms
from spectre.speculation.journal import WARM_UP, Round
from spectre.speculation.policy.estimates import CostCurve
from spectre.speculation.target.borrower import Borrower

log = logging.getLogger(__name__)


def welcome_of(checkpoint: Checkpoint, window: int = 0) -> wire.Welcome:
    hello = checkpoint.hello
    return wire.Welcome(hello.version, hello.model, hello.fingerprint, window, stops=True)


def make_lender(settings: Settings, checkpoint: Checkpoint, runner: Device) -> Lender:
    capacity = runner.capacity
    terms = Terms(time_share=settings.lend_time_share, kv_share=settings.lend_kv_share)
    welcome = welcome_of(checkpoint, capacity.window)
    return Lender(welcome, terms, settings.lend_max_sessions, (capacity.pages - 1) * PAGE)


def load_runners(
    settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None = None
) -> tuple[Runner, Runner | None]:
    device = choose_device(settings.device)
    try:
        model = Model(checkpoint, device, choose_dtype(settings.dtype, checkpoint, device))
        drafter = None
        if draft:
            drafter = Model(draft, device, choose_dtype(settings.dtype, draft, device))
        capacity = plan_capacity(settings, model, drafter)
        runner = Runner(model, capacity)
        if drafter is None:
            return runner, None
        window = min(drafter.size.window, capacity.window + 2 * wire.MAX_DEPTH + 2)
        own = capacity._replace(window=window, lanes=settings.max_num_seqs)
        return runner, Runner(drafter, own, urgent=True)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{checkpoint.name} and its KV cache do not fit in the free memory of {device}"
        ) from None


def assemble(
    settings: Settings,
    checkpoint: Checkpoint,
    runner: Device,
    cost: CostCurve | None = None,
    private: tuple[Checkpoint, Runner] | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Engine:
    """An engine with its roles, and no socket yet."""
    borrower = None
    if settings.borrows:
        borrower = Borrower(settings, checkpoint.hello, runner.vocab_size, cost)
    lender = make_lender(settings, checkpoint, runner) if settings.lend else None
    engine = Engine(settings, checkpoint, runner, borrower, lender, clock)
    for tokens, seconds in cost.measured.items() if cost else ():
        engine.rounds.append(Round(WARM_UP, seconds=seconds, tokens=tokens))
    if borrower and private:
        own = dataclasses.replace(
            settings, lend_time_share=1, lend_kv_share=1, lend_max_sessions=settings.max_num_seqs
        )
        drafter = Engine(own, *private, None, make_lender(own, *private), clock)
        link = PrivateLink(borrower, drafter)
        engine.links.append(link)
        if not settings.drafter:
            borrower.share_device(overlaps=runner.overlaps)
        engine.companion = link.work
    return engine


def _core_sharer(lender: Lender) -> Callable[[float], None]:
    """Two processes that each take every core are slower than two that take half."""
    every = torch.get_num_threads()

    def share(now: float) -> None:
        threads = max(every // 2, 1) if lender.targets_busy(now) else every
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    return share


def build_engine(
    settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None = None
) -> Engine:
    # Whatever can fail quickly does so before the weights load.
    drafters = [address.checked(text, settings) for text in settings.drafter]
    key = load_key(settings.link_key) if settings.link_key else None
    if draft and (reason := wire.mismatch(checkpoint.hello, welcome_of(draft))):
        raise SetupError(f"Cannot use --draft-model: {reason}")
    with contextlib.ExitStack() as on_failure:
        listener = None
        if settings.lend:
            listener = Listener(address.checked(settings.lend, settings), settings.link_key)
            on_failure.callback(listener.close)
        runner, draft_runner = load_runners(settings, checkpoint, draft)
        cost = warm_up(runner, graphs=not settings.enforce_eager)
        if draft_runner:
            warm_up(draft_runner, graphs=not settings.enforce_eager)
        on_failure.pop_all()
    private = (draft, draft_runner) if draft and draft_runner else None
    engine = assemble(settings, checkpoint, runner, cost, private)
    if engine.lender and listener:
        if listener.local and not runner.overlaps:
            engine.before_step = _core_sharer(engine.lender)
        engine.links.append(DrafterLink(engine.lender, listener))
    if engine.borrower and drafters:
        engine.links.append(TargetLink(engine.borrower, Resolver(drafters), key))
    model, capacity = runner.model, runner.capacity
    log.info(
        "Loaded %s: %s on %s, window %d, KV cache of %d tokens",
        checkpoint.name, model.dtype, model.device, capacity.window, (capacity.pages - 1) * PAGE,
    )  # fmt: skip
    return engine

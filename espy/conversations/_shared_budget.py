"""A `Budget` whose accounts are kept outside the process, and follow the same rules as any other's."""

from __future__ import annotations

import functools
import logging
import random
import secrets
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn, Protocol, Self

import anyio
import attrs

from espy._concurrency import LOCK, Waiter, in_forked_child
from espy._layers.budget.ledger import Ledger, RequestSize, Reservation
from espy._layers.budget.limits import Budget
from espy._values.usage import Usage
from espy.errors import StorageError

InThread = Callable[[Callable[[], Any]], Awaitable[Any]]
_jitter = random.Random()
_settling: set[threading.Thread] = set()
in_forked_child(_settling.clear)


@attrs.frozen
class Share:
    """What one call has reserved; see `Reservation`. `usd` is `None` if no dollars were counted."""

    output: int
    tokens: int
    usd: float | None
    slot: bool

    def as_usage(self) -> Usage:
        output = min(self.output, self.tokens)
        return Usage(requests=1, input_tokens=self.tokens - output, output_tokens=output, cost=self.usd)


@attrs.frozen
class Balance:
    """What has been spent, and the share of each call in flight, by its token."""

    spent: Usage
    usd: float
    shares: Mapping[int, Share]


class Accounts(Protocol):
    """Where the spending is kept. Each method blocks, and is one transaction."""

    name: bytes

    def spent(self) -> Usage: ...
    def charge(self, usage: Usage) -> None: ...
    def reserve(self, token: int, decide: Callable[[Balance], Share | None]) -> Share | None: ...
    def settle(self, token: int, usage: Usage | None) -> None: ...


class SharedBudget(Budget):
    """A budget that several processes spend from. Reading `spent`, and `charge`, wait for the database."""

    def __init__(self, accounts: Accounts, in_thread: InThread, **limits: Any) -> None:
        super().__init__(**limits)
        self._accounts = accounts
        self._ledger = _SharedLedger(self, accounts, in_thread)

    @property
    def spent(self) -> Usage:
        wait_for_settlements()
        return self._accounts.spent()

    def charge(self, usage: Usage) -> None:
        self._accounts.charge(usage)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError("A shared budget cannot be pickled. Call conversations.budget() in each process.")


@attrs.define
class _Claim:
    """Names a reservation in the database. The lock makes settling wait for a write that is under way."""

    token: int = attrs.field(factory=lambda: secrets.randbits(63))
    lock: threading.Lock = attrs.field(factory=threading.Lock)
    settled: bool = False


class _SharedLedger(Ledger):
    """Grants every reservation at once, and then has `confirm` find room for it in the shared accounts."""

    def __init__(self, budget: Budget, accounts: Accounts, in_thread: InThread) -> None:
        super().__init__(budget)
        self.shared_as = accounts.name
        self._accounts = accounts
        self._in_thread = in_thread

    def forget_calls(self) -> None:
        super().forget_calls()
        self._claims: dict[Reservation, _Claim] = {}
        self._pollers: dict[Reservation, Waiter] = {}

    def offer(
        self, size: RequestSize, waiting: list[Reservation], blocked_threads: tuple[int, ...]
    ) -> Reservation:
        return Reservation(self, size.output, 0, 0.0, slot=False, lender=None)

    async def confirm(
        self,
        reservation: Reservation,
        size: RequestSize,
        waiting: list[Reservation],
        blocked: tuple[int, ...],
    ) -> None:
        claim = _Claim()
        with LOCK:
            self._claims[reservation] = claim
        pause = 0.01
        try:
            while True:
                waiter = Waiter()
                with LOCK:
                    self._pollers[reservation] = waiter
                    own = {each.token: held for held, each in self._claims.items()}
                decide = functools.partial(self._decide, size, own, waiting, blocked)
                share = await self._in_thread(functools.partial(self._reserve, claim, decide))
                await anyio.lowlevel.checkpoint_if_cancelled()
                if share is not None:
                    break
                self._drain_streams()
                with anyio.move_on_after(pause * _jitter.uniform(0.5, 1)):
                    await waiter.wait()
                pause = min(pause * 1.5, 0.5)
        finally:
            with LOCK:
                del self._pollers[reservation]
        reservation.output = share.output
        reservation.tokens = share.tokens
        reservation.usd = share.usd or 0.0

    def _reserve(self, claim: _Claim, decide: Callable[[Balance], Share | None]) -> Share | None:
        with claim.lock:
            return None if claim.settled else self._accounts.reserve(claim.token, decide)

    def _decide(
        self,
        size: RequestSize,
        own: dict[int, Reservation],
        waiting: list[Reservation],
        blocked: tuple[int, ...],
        balance: Balance,
    ) -> Share | None:
        """Ask an ordinary ledger that has every process's calls in it. `own` has this process's, by token."""
        ledger = Ledger(self.budget, balance.spent, balance.usd)
        waiting_here = []
        slots = 0
        for token, share in balance.shares.items():
            # Another process may have a higher limit, and a ledger expects no more slots than its own.
            slot = share.slot and slots != self.budget.concurrency
            slots += slot
            copy = Reservation(ledger, share.output, share.tokens, share.usd or 0.0, slot, None, thread=0)
            if token in own:
                copy.thread = own[token].thread
                copy.stalls = own[token].stalls
                if own[token] in waiting:
                    waiting_here.append(copy)
            ledger.grant(copy)
        reservation = ledger.offer(size, waiting_here, blocked)
        if reservation is None:
            return None
        return Share(
            reservation.output,
            reservation.tokens,
            None if self.budget.usd is None else reservation.usd,
            reservation.slot,
        )

    def charge(self, usage: Usage) -> None:
        """This is a journal's replay of a call, which the accounts counted when it was first made."""

    def settle(self, reservation: Reservation, usage: Usage | None) -> None:
        """The caller cannot wait, so a thread does it. Until then, the call's whole share stays reserved."""
        with LOCK:
            self.reservations.remove(reservation)
            self._streams.pop(reservation, None)
            if reservation not in self._claims:
                return
        # It is no daemon, so that the process waits for it before it exits.
        thread = threading.Thread(
            target=self._settle, args=(reservation, usage), name="espy.budget", daemon=False
        )
        with LOCK:
            _settling.add(thread)
            thread.start()

    def _settle(self, reservation: Reservation, usage: Usage | None) -> None:
        claim = self._claims[reservation]
        try:
            with claim.lock:
                claim.settled = True
                self._accounts.settle(claim.token, usage)
        except StorageError as error:
            logging.getLogger("espy").warning("A call will be charged all that it reserved. %s", error)
        finally:
            with LOCK:
                del self._claims[reservation]
                _settling.discard(threading.current_thread())
                if self._pollers:
                    next(iter(self._pollers.values())).wake()


def wait_for_settlements() -> None:
    """Block until the calls that have ended in this process are in their budgets' accounts."""
    with LOCK:
        threads = list(_settling)
    for thread in threads:
        thread.join()

"""A shared budget's accounts as rows: what each period has spent, and a lease for each call in flight."""

from __future__ import annotations

import time
from collections.abc import Callable

import attrs

from espy import Usage
from espy.conversations._database import Connection, pack, unpack
from espy.conversations._leases import Leases, Row
from espy.conversations._shared_budget import Balance, Share

PERIODS = {None: "", "hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m"}


class Spending:
    """The accounts of one name. A call counts toward the period in which it began."""

    def __init__(self, leases: Leases, key: bytes, per: str | None) -> None:
        self.name = f"budget {per or 'ever'} ".encode() + key
        self._leases = leases
        self._database = leases.database
        self._period_format = PERIODS[per]

    def _period(self) -> str:
        return time.strftime(self._period_format, time.gmtime(time.time()))

    def spent(self) -> Usage:
        return self._database.write([self.name], lambda sql: self._balance(sql, self._period()).spent)

    def charge(self, usage: Usage) -> None:
        self._database.write([self.name], lambda sql: self._add(sql, self._period(), usage))

    def reserve(self, token: int, decide: Callable[[Balance], Share | None]) -> Share | None:
        def work(sql: Connection) -> Share | None:
            period = self._period()
            share = decide(self._balance(sql, period))
            if share is not None:
                self._leases.add(sql, self.name, token, pack({"period": period, **attrs.asdict(share)}))
            return share

        return self._database.write([self.name], work)

    def settle(self, token: int, usage: Usage | None) -> None:
        def work(sql: Connection) -> None:
            # If the row is gone, another process took this one for dead, and has charged the whole share.
            for row in self._leases.on(sql, self.name):
                if row.token == token:
                    self._end(sql, row, usage)

        try:  # If a power cut undoes this, the whole share is charged, so it need not wait for the disk.
            self._database.write([self.name], work, durable=False)
        finally:
            self._leases.forget(token)

    def _balance(self, sql: Connection, period: str) -> Balance:
        """The accounts now. A dead process's call may have been answered, so it loses its whole share."""
        shares = {}
        for row in self._leases.on(sql, self.name):
            _, share = _terms_of(row)
            if self._leases.is_dead(sql, row):
                self._end(sql, row, share.as_usage())
            else:
                shares[row.token] = share
        return attrs.evolve(self._totals(sql, period), shares=shares)

    def _end(self, sql: Connection, row: Row, usage: Usage | None) -> None:
        self._leases.remove(sql, self.name, row.token)
        if usage is not None:
            period, _ = _terms_of(row)
            self._add(sql, period, usage)

    def _totals(self, sql: Connection, period: str) -> Balance:
        rows = sql.run("SELECT spent FROM espy_spending WHERE name = ? AND period = ?", self.name, period)
        if not rows:
            return Balance(Usage(), 0.0, {})
        totals = unpack(rows[0][0])
        return Balance(Usage.from_dict(totals["usage"]), totals["usd"], {})

    def _add(self, sql: Connection, period: str, usage: Usage) -> None:
        before = self._totals(sql, period)
        # The dollars are summed apart, since one call of unknown price makes the usage's cost unknown.
        totals = {"usage": (before.spent + usage).to_dict(), "usd": before.usd + (usage.cost or 0)}
        sql.run(
            """INSERT INTO espy_spending VALUES (?, ?, ?)
            ON CONFLICT (name, period) DO UPDATE SET spent = excluded.spent""",
            self.name,
            period,
            pack(totals),
        )


def _terms_of(row: Row) -> tuple[str, Share]:
    terms = unpack(row.terms or b"")
    period = terms.pop("period")
    return period, Share(**terms)

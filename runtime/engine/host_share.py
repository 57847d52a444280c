"""Keeps a request's grammar, stop strings and bad words from slowing other requests."""

from collections.abc import Iterable
from dataclasses import dataclass

from hloserve.runtime.decoding.state import ChoiceGroup, ChoiceState
from hloserve.runtime.requests.sampling_params import MAX_CHOICES

SHARE = 0.15  # of the engine's time, for the hooks of all requests together
SLACK_S = 0.03  # how far ahead of its share a caller's hooks may get


@dataclass
class _Account:
    debt_s: float = 0.0
    token_s: float = 0.0  # what a token cost in the latest step


class HostShare:
    """Hooks run between steps, so all requests wait for them. Each caller is charged for its own.

    Steps pay the debts off, and a caller who is too far in debt sits steps out. Debts count from
    the least indebted caller's, so the engine never idles, and equals never wait for each other.
    """

    def __init__(self) -> None:
        self._accounts: dict[object, _Account] = {}
        self._resting: list[ChoiceState] = []

    def charge(self, choices: Iterable[ChoiceState], step_s: float) -> None:
        """Records a step that took `step_s`, with the hooks that it ran for `choices`."""
        costs_s: dict[object, list[float]] = {}
        for choice in choices:
            if choice.group.has_hooks and choice.hooks_s:
                costs_s.setdefault(choice.group.caller, []).append(choice.hooks_s)
                choice.hooks_s = 0.0
        for caller, each_s in costs_s.items():
            account = self._accounts.setdefault(caller, _Account())
            account.debt_s += sum(each_s)
            account.token_s = sum(each_s) / len(each_s)
        credit_s = SHARE * step_s
        by_debt = sorted(self._accounts.items(), key=lambda item: item[1].debt_s)
        for num_paid, (caller, account) in enumerate(by_debt):
            paid_s = min(account.debt_s, credit_s / (len(by_debt) - num_paid))
            account.debt_s, credit_s = account.debt_s - paid_s, credit_s - paid_s
            if not account.debt_s and account.token_s * MAX_CHOICES < SLACK_S:
                del self._accounts[caller]

    def rest(self, running: Iterable[ChoiceState]) -> None:
        """Marks the choices that sit out the next step, of those running and their siblings."""
        for choice in self._resting:
            choice.sequence.resting = False
        self._resting = []
        if not self._accounts:
            return
        running = set(running)
        groups: dict[object, dict[ChoiceGroup, None]] = {}
        for choice in running:
            groups.setdefault(choice.group.caller, {})[choice.group] = None
        self._accounts = {c: self._accounts.get(c) or _Account() for c in groups}
        least_s = min((account.debt_s for account in self._accounts.values()), default=0)
        for caller, account in self._accounts.items():
            account.debt_s -= least_s
            choices = [
                c for group in groups[caller] for c in group.choices if c.started and not c.done
            ]
            if account.debt_s + len(choices) * account.token_s <= SLACK_S:
                continue
            # One that runs comes first, so the least indebted caller always has work.
            choices.sort(key=lambda c: (c not in running, c.num_generated))
            room_s = SLACK_S - account.debt_s
            self._resting += choices[0 if room_s < 0 else 1 + int(room_s / account.token_s) :]
        for choice in self._resting:
            choice.sequence.resting = True

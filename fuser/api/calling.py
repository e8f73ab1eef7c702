"""A caller: runs each call of a model as one plan if it can, and otherwise hands it over."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from fuser.errors import FuserError, NotOnePlan
from fuser.guards.inventory import Scope
from fuser.guards.signature import Call, call_signature
from fuser.guards.state import Guards
from fuser.report.plan import Plan
from fuser.specialise.cache import PlanCache, collected_plans
from fuser.specialise.devices import device_for
from fuser.specialise.failures import wrap_error
from fuser.specialise.options import Options
from fuser.specialise.snapshot import Snapshot
from fuser.specialise.source import Model, Source

if TYPE_CHECKING:
    from fuser.backend.handover import HandOver

log = logging.getLogger("fuser")


class Session:
    """What a compiled model's callers share: options, frozen weights and the latest plans."""

    def __init__(self, source: Source, options: Options) -> None:
        self.options, self.snapshot = options, Snapshot(source.model, copies=not source.is_file)
        self.root = Caller(source, self)
        # For `forward`, and for the submodules that other methods call.
        self.others: dict[Hashable, Caller] = {}
        self.plans: list[Plan | None] = []

    def caller(self, key: Hashable, function: Any) -> "Caller":
        if key not in self.others or self.others[key].source.model != function:
            self.others[key] = Caller(Model(function), self)
        return self.others[key]

    @contextmanager
    def collecting(self) -> Iterator[dict[Plan, None]]:
        """Makes `plans` all those that run inside."""
        outer, plans = collected_plans.get(), dict[Plan, None]()
        token = collected_plans.set(plans)
        try:
            yield plans
        finally:
            collected_plans.reset(token)
            if outer is not None:
                outer |= plans

    def refresh(self) -> None:
        if self.options.freeze and not self.root.source.is_file:
            self.snapshot.clear()
            self.snapshot.take()
            for caller in (self.root, *self.others.values()):
                caller.refresh()


class Caller:
    """The plans of one callable, and its hand-over to Dynamo."""

    def __init__(self, source: Source, session: Session) -> None:
        self.source, self._session = source, session
        self.cache = PlanCache(source, session.options, session.snapshot)
        # Why the latest call was not one plan, if it was not.
        self.refusal: NotOnePlan | None = None
        self._hand_over: HandOver | None = None
        self._handed: Counter[Hashable] = Counter()
        self._logged: set[str] = set()

    def __call__(self, call: Call, device: torch.device | None = None) -> Any:
        try:
            # One plan is tried again after 1, 2, 4... calls, since the model may have settled.
            count = self._handed and self._handed[self._kind(call)]
            if not (count and count & (count - 1)):
                try:
                    result = self.cache(call, device)
                except NotOnePlan as refusal:
                    self._note(refusal)
                else:
                    self._session.plans, self.refusal = [self.cache.latest_plan], None
                    if count:
                        self._handed.pop(self._kind(call), None)
                    return result
            return self._handed_over(call)
        except FuserError:
            raise
        except Exception as error:
            raise wrap_error(error) from error

    def prepare(self, call: Call, device: torch.device | None) -> None:
        """Dynamo compiles only as it runs, so a call that is not one plan is left for later."""
        try:
            plan = self.cache.prepare(call, device).specialisation.plan
            self._session.plans, self.refusal = [plan], None
        except NotOnePlan as refusal:
            self._note(refusal)
            self._log_refusal()

    def refresh(self) -> None:
        self.cache.refresh()
        if self._hand_over:
            self._hand_over.refresh()

    def _note(self, refusal: NotOnePlan) -> None:
        if self._session.options.fullgraph or not isinstance(self.source, Model):
            raise refusal
        # A copy, as its traceback would keep the call's tensors alive.
        self.refusal = NotOnePlan(refusal.cause, place=refusal.place, remedy=refusal.remedy)
        if self._session.options.freeze:
            self._session.snapshot.take()

    def _handed_over(self, call: Call) -> Any:
        from fuser.backend.handover import HandOver  # Dynamo is slow to import

        session, kind = self._session, self._kind(call)
        if self._hand_over is None:
            self._hand_over = HandOver(self.source.model, session.options, session.snapshot)
        try:
            with session.collecting() as plans:
                result = self._hand_over(*call)
        except FuserError:
            # Mixed devices are the commonest cause, and this names the tensors.
            device_for(call_signature(*call)[0], Guards(self.source.model, Scope()), None)
            raise
        # Only now is it known that the call itself was not at fault.
        session.plans = list(plans)
        self._handed[kind] += 1
        self._log_refusal()
        return result

    def _log_refusal(self) -> None:
        if self.refusal and (why := str(self.refusal).partition("\n")[0]) not in self._logged:
            self._logged.add(why)
            log.warning("not one plan, so handed over to torch.compile: %s", why)

    def _kind(self, call: Call) -> Hashable:
        """Equal for calls that are likely to be handed over for the same reason."""
        (args, kwargs), model = call, getattr(self.source.model, "__self__", self.source.model)
        types, is_training = map(type, (*args, *kwargs.values())), getattr(model, "training", None)
        return *types, *kwargs, len(call_signature(*call)[0]), is_training

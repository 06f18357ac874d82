"""Takes over `kernel[grid](...)` for all the wheels that serve in this process.

There is one router, since a call is a miss only when no wheel has it. protocol.py says what it
asks of each wheel.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

from triton import knobs
from triton.runtime import jit
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ..jitcall import driver
from ..jitcall.arguments import launchable
from ..jitcall.call import OPTIONS, options_of
from ..jitcall.patching import Layer, Patch
from . import compiles, host_math
from .autotune import Autotuning, Probe
from .dispatch import Match, Route
from .protocol import GENERATION, SHARED_ROUTER, Binding, Distance, Member, Mismatch

if TYPE_CHECKING:
    from ..jitcall.triton_types import Grid, JitFunction

Run = Callable[..., object]


def shared_router() -> Router:
    """This process's router. One of an older release hands its wheels over to a new one."""
    found: Router | None = vars(JITFunction).get(SHARED_ROUTER)
    if found is not None and getattr(found, "generation", 1) >= GENERATION:
        return found
    router, members = Router(), list(found.servings) if found else []
    setattr(JITFunction, SHARED_ROUTER, router)
    for member in members if found else ():
        found.leave(member)  # type: ignore[union-attr]
    for member in reversed(members):
        member._router = router
        router.join(member)
    return router


class Router:
    generation = GENERATION

    def __init__(self) -> None:
        self.servings: list[Member] = []
        """The latest first."""
        self.routes: dict[int, Route] = {}
        """By the id of the jit function."""
        self._autotuning = Autotuning(self)
        self._patches: list[Patch] = []
        self._run: Run | None = None
        self._lock = threading.RLock()

    def join(self, serving: Member) -> None:
        with self._lock:
            if not self._patches:
                self._patches.append(Patch(JITFunction, "run", self._wrap_run, Layer.SERVE))
                self._entrance = self._patches[0].entrance
                self._patches += [
                    *self._autotuning.patches(Autotuner),
                    Patch(JITFunction, "__getitem__", self._wrap_getitem, Layer.SERVE),
                    *compiles.patches(self),
                    *driver.patches(),
                    *host_math.patches(jit),
                ]
            self._set_servings([serving, *self.servings])

    def leave(self, serving: Member) -> None:
        with self._lock:
            self._set_servings([other for other in self.servings if other is not serving])
            while self._patches and not self.servings:
                self._patches.pop().undo()

    def _set_servings(self, servings: list[Member]) -> None:
        self.servings = servings
        for route in list(self.routes.values()):
            self._forget(route)

    def _forget(self, route: Route) -> None:
        route.close()
        self.routes.pop(id(route.function), None)
        self._autotuning.forget()

    def route(self, function: JitFunction) -> Route:
        route = self.routes.get(id(function))
        if route is not None and not route.is_stale():
            return route
        with self._lock:
            if route is not None:
                self._forget(route)
            if id(function) not in self.routes:
                self.routes[id(function)] = Route(function, self.servings)
            return self.routes[id(function)]

    def may_skip_run(self, function: JitFunction) -> bool:
        """False if something else wraps `run`, as a recorder or a subclass does."""
        entrance = self._entrance
        is_ours = getattr(function.run, "__func__", None) is entrance.installed
        return is_ours and entrance.inner is self._run  # `leads_to`, less the cost of a call.

    def _wrap_getitem(self, previous: Run) -> Run:
        find, may_skip_run = self.routes.get, self.may_skip_run

        def getitem(function: JitFunction, grid: Grid) -> object:
            route = find(id(function))
            if route is not None and route.direct is not None and may_skip_run(function):
                return MethodType(route.direct, grid)  # As `partial`, but quicker.
            return previous(function, grid)

        return getitem

    def _wrap_run(self, previous: Run) -> Run:
        find = self.routes.get

        def run(
            function: JitFunction, /, *args: object, grid: Grid, warmup: int, **named: Any
        ) -> object:
            if not warmup and (route := find(id(function))) is not None:
                result = route.quick(grid, *args, **named)
                if result is not None:
                    return result
            if self.servings:
                result = self._serve(self.route(function), args, named, grid, warmup)
                if result is not None:
                    return result
            return previous(function, *args, grid=grid, warmup=bool(warmup), **named)

        self._run = run
        return run

    def _serve(
        self, route: Route, args: Sequence[object], named: dict[str, Any], grid: Grid, warmup: int
    ) -> object:
        """The launch's result, or None to leave the call to Triton. A `Probe` gets a `Match`."""
        values, extra = route.bind(*args, **named)
        options = options_of(named, extra) | ({"debug": True} if knobs.runtime.debug else {})
        match = route.find(values, options)
        if warmup and isinstance(warmup, Probe):
            return match
        if match.bindings and warmup:
            return match.bindings[0].result
        if match.bindings:
            for hook in route.function.pre_run_hooks:
                hook(*args, **named)
            if callable(grid):
                grid = grid(dict(zip(route.function.arg_names, values, strict=True)))
            passed = grid, *map(launchable, values)
            for binding in match.bindings:
                if (refusal := _launch(binding, passed)) is None:
                    route.learn(binding, values, args, named)
                    return binding.result
                match = match._replace(mismatch=Mismatch(Distance.REFUSED, refusal))
        if isinstance(warmup, Probe):
            return match
        if not self._autotuning.is_falling_back():
            self.miss(match, None if warmup else grid)
        return None

    def miss(self, match: Match, grid: Grid | None) -> None:
        """Tell every wheel, and then raise or warn."""
        servings, call, reason = self.servings, match.call, match.mismatch.reason
        is_first = [serving._miss(call, match.values, grid, reason) for serving in servings]
        text = f"no binary for {call.function.__name__} of {call.function.__module__}: {reason}."
        if any(serving._strict for serving in servings):
            advice = " `kernelkiln record` adds the call to the project."
            raise RuntimeError(text + advice if _recording_helps(match) else text)
        if any(is_first):
            warnings.warn(f"{text} Triton will compile it.", RuntimeWarning, stacklevel=2)


def _recording_helps(match: Match) -> bool:
    if match.mismatch.distance in (Distance.REFUSED, Distance.UNSERVABLE):
        return False
    return match.call.problem() is None and match.call.options.keys() <= OPTIONS


def _launch(binding: Binding, passed: Sequence[object]) -> str | None:
    """The reason for launching nothing, if any."""
    try:
        refusal = binding.launch(*binding.pick(passed))
    except ImportError as error:
        return str(error).rstrip(".")
    if refusal is None:
        binding.hits += 1
    return refusal

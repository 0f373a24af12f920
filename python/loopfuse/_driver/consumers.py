"""A `for` over a rewritten generator, whose steps the generator's own loop offers with its own.

While that loop launches, the consumer's frame is waiting for the next item, where nothing can see
its variables. It gets their new values before it runs again.
"""

import sys
from collections.abc import Callable, Iterator
from types import CellType, FrameType, FunctionType, GeneratorType
from typing import Any

from loopfuse._capture.record import Offer
from loopfuse._driver.driver import Driver, State
from loopfuse._driver.state_probe import variables_of
from loopfuse._driver.unfused import ItemAccount, one_at_a_time
from loopfuse._errors import Refusal
from loopfuse._plan.places import MISSING, get_place
from loopfuse._plan.site import Site
from loopfuse._rewrite.transform import DELEGATE, is_rewritten
from loopfuse._rewrite.yields import body_of
from loopfuse._run.pending import Pending
from loopfuse._source.origins import CONSUME, is_library_file

OFFER = object()  # given to a loop in the place of an item


def is_rewritten_generator(value: Any) -> bool:
    is_function = type(value) is GeneratorType and value.gi_code.co_name != "<genexpr>"
    return is_function and is_rewritten(value.gi_code)


def cells_of(holder: Callable[[], Any]) -> dict[str, CellType]:
    return dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))


def offer_in(
    frame: FrameType, cells: Callable[[], Any], site: Site, stream: Any, position: int, steps: int
) -> Offer:
    """Of a rewritten loop. `cells` closes over the frame's cells."""
    code, variables = frame.f_code, variables_of(frame)
    first = code.co_varnames[0] if code.co_argcount else ""
    return Offer(site, variables, frame.f_globals, cells_of(cells), stream, position, steps, first)


class Consumer:
    """It holds no frame, since a cycle would put off the generator's clean-up."""

    def __init__(self, site: Site, generator: Any) -> None:
        self.site, self._generator = site, generator
        self._cells: dict[str, CellType] = {}  # the frame's own
        self._lent: dict[str, CellType] = {}  # stand for its other variables, in a launch
        self._has_news = False

    def __iter__(self) -> Iterator[Any]:
        yield OFFER
        # The loop of `list` or `sum` has no state but what it collects.
        is_users = not is_library_file(self.site.place.line.file)
        account = ItemAccount(self.site) if is_users else None
        while True:
            try:
                item = next(self._generator, OFFER)
            except BaseException:
                if self._has_news:  # a handler may read the variables
                    yield OFFER
                raise
            if self._has_news:
                yield OFFER
            if item is OFFER:
                break
            is_watched = account is not None and account.is_time_loop is not False
            if account is None or not is_watched or (refusal := self._refusal()) is None:
                yield item
                continue
            account.before_step(item, refusal)
            yield item
            account.after_step(sys._getframe(1))
        if account is not None:
            account.finish()

    def _refusal(self) -> Refusal | None:
        """None while a loop that the items come from may still fuse."""
        drivers = list(_drivers_in(self._generator))
        if any(driver.state is not State.GIVEN_UP for driver in drivers):
            return None
        refusals = (driver.account.refusal for driver in reversed(drivers))
        return next(filter(None, refusals), None) or one_at_a_time(self._generator)

    def offer(self, pending: Pending | None, cells: Callable[[], Any]) -> dict[str, Any]:
        """Called by the rewritten loop: once as it starts, and whenever there is news."""
        if not self._has_news:
            self._cells = cells_of(cells)
            if pending is not None:
                variables = variables_of(sys._getframe(1))
                for name in self.site.lists:
                    pending.settle(variables.get(name))
            return {}
        body, lent = body_of(self.site), self._lent
        assert body is not None
        self._has_news, self._lent = False, {}
        news = {name: get_place(lent[name], "cell_contents") for name in body.assigned & set(lent)}
        return {name: value for name, value in news.items() if value is not MISSING}

    def as_function(self, frame: FrameType) -> FunctionType | None:
        """The loop's step. `frame` is the loop's own."""
        if (body := body_of(self.site)) is None:
            return None
        cells = dict(self._cells)
        if body.yields:
            if (following := consumer_of(frame)) is None:
                return None
            cells[CONSUME] = CellType(following)
        if not self._has_news:
            variables = variables_of(frame)
            self._lent = {
                name: CellType(variables[name]) if name in variables else CellType()
                for name in set(body.code.co_freevars) - set(cells)
            }
            self._has_news = True
        closure = tuple((cells | self._lent)[name] for name in body.code.co_freevars)
        return FunctionType(body.code, frame.f_globals, closure=closure)


def _drivers_in(generator: Any) -> Iterator[Driver]:
    """Those of the loops that it has stopped in, from the outermost on."""
    if is_rewritten_generator(generator) and generator.gi_frame is not None:
        for value in variables_of(generator.gi_frame).values():
            if issubclass(type(value), Driver):
                yield value
            elif type(value) is Consumer:
                yield from _drivers_in(value._generator)
        yield from _drivers_in(generator.gi_yieldfrom)


def consumer_of(frame: FrameType) -> FunctionType | None:
    """The step of the loop that is waiting for the next item of this generator's frame, if any."""
    caller = frame.f_back
    if caller is not None and DELEGATE in caller.f_code.co_varnames:
        delegate = variables_of(caller).get(DELEGATE)
        is_delegate = type(delegate) is GeneratorType and delegate.gi_frame is frame
        return consumer_of(caller) if is_delegate else None
    if caller is None or caller.f_back is None or caller.f_code is not Consumer.__iter__.__code__:
        return None
    consumer: Consumer = variables_of(caller)["self"]
    return consumer.as_function(caller.f_back)

"""Metrics, and readers of them. `tapelib.runtime` has the public names."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, SupportsFloat, TypeVar

from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.plumbing import forking

Labels = tuple[str, ...]

_METRICS: dict[str, "_Metric[Any]"] = {}
# Re-entrant, since a finalizer that updates a metric may run in the middle of an update.
_LOCK = forking.new_lock()


class _Cell:
    def __init__(self, value: Any) -> None:
        self.value = value


Cell = TypeVar("Cell", bound=_Cell)


class _Metric(Generic[Cell]):
    def __init__(self, name: str, labels: Sequence[str], start: Any, cell: type[Cell]) -> None:
        self.name, self.labels = name, (labels,) if isinstance(labels, str) else tuple(labels)
        self._start, self._new_cell = start, cell
        self._cells: dict[Labels, Cell] = {}
        if _METRICS.setdefault(name, self) is not self:
            raise InvalidValueError(f"There is already a metric named {name!r}.")

    def cell(self, *labels: str) -> Cell:
        """The cell for these values of the labels."""
        if len(labels) != len(self.labels):
            raise InvalidValueError(
                f"{self.name} has the labels {list(self.labels)}, but got {len(labels)} value(s)."
            )
        return self._cells.get(labels) or self._cells.setdefault(
            labels, self._new_cell(self._start)
        )


class CounterCell(_Cell):
    """One count of a `Counter`, which is its `value`."""

    def increment(self, amount: float = 1) -> None:
        """Add `amount`, which must not be negative."""
        if not amount >= 0:
            raise InvalidValueError(f"A counter only goes up, not by {amount}. Use a Gauge.")
        with _LOCK:
            self.value += amount


class Counter(_Metric[CounterCell]):
    """A count that only goes up. `cell(*values)` gives its `CounterCell` for these `labels`.

    As for every metric, its `name` must be unused, and is how a `Reader` finds it.

    >>> steps = tl.runtime.Counter("/example/steps", ["phase"])
    >>> steps.cell("train").increment(2)
    >>> steps.cell("train").value, steps.cell("test").value
    (2, 0)
    """

    def __init__(self, name: str, labels: Sequence[str] = ()) -> None:
        super().__init__(name, labels, 0, CounterCell)


class GaugeCell(_Cell):
    """One `value` of a `Gauge`."""

    def set(self, value: Any) -> None:
        """Replace the value with one of the gauge's kind."""
        kind, plain = type(self.value), value.item() if hasattr(value, "item") else value
        if type(plain) is not kind:
            raise InvalidTypeError(f"This gauge holds {kind.__name__} values, not {value!r}.")
        self.value = plain


class Gauge(_Metric[GaugeCell]):
    """A present value of one `kind`: int, str or bool. It starts as 0, "" or False.

    `name`, `labels` and `cell`, which gives a `GaugeCell`, are as for a `Counter`.

    >>> phase = tl.runtime.Gauge("/example/phase", kind=str)
    >>> phase.cell().set("warm-up")
    >>> phase.cell().value
    'warm-up'
    """

    def __init__(self, name: str, labels: Sequence[str] = (), kind: type = int) -> None:
        if kind not in (int, str, bool):
            raise InvalidValueError(f"The kind of a gauge is int, str or bool, not {kind!r}.")
        super().__init__(name, labels, kind(), GaugeCell)


class Histogram(NamedTuple):
    """The `count`, `sum`, `sum_of_squares`, `min` and `max` of the samples, and their `buckets`.

    Bucket i counts those from `limits[i - 1]` up to but without `limits[i]`. The last is for those
    from the last limit on.
    """

    limits: tuple[float, ...]
    buckets: tuple[int, ...]
    count: int = 0  # type: ignore[assignment]
    sum: float = 0.0
    sum_of_squares: float = 0.0
    min: float = math.inf
    max: float = -math.inf

    def __sub__(self, earlier: "Histogram") -> "Histogram":
        """What has been added since. The extremes are still those of all the samples."""
        return self._replace(
            buckets=tuple(a - b for a, b in zip(self.buckets, earlier.buckets, strict=True)),
            count=self.count - earlier.count,
            sum=self.sum - earlier.sum,
            sum_of_squares=self.sum_of_squares - earlier.sum_of_squares,
        )


class SamplerCell(_Cell):
    """One histogram of a `Sampler`, which is its `value`."""

    def add(self, sample: SupportsFloat) -> None:
        """Count one sample, which must not be NaN."""
        if math.isnan(sample := float(sample)):
            raise InvalidValueError("A sampler has no bucket for NaN.")
        with _LOCK:
            limits, buckets, count, total, squares, least, most = self.value
            place = bisect.bisect_right(limits, sample)
            self.value = Histogram(
                limits,
                (*buckets[:place], buckets[place] + 1, *buckets[place + 1 :]),
                count + 1,
                total + sample,
                squares + sample * sample,
                min(least, sample),
                max(most, sample),
            )


class Sampler(_Metric[SamplerCell]):
    """A histogram between rising `limits`, with a bucket for overflow. A boundary value goes up.

    `name`, `labels` and `cell`, which gives a `SamplerCell`, are as for a `Counter`.

    >>> limits = tl.runtime.Sampler.exponential_limits(1, 2, 3)
    >>> seconds = tl.runtime.Sampler("/example/seconds", limits)
    >>> seconds.cell().add(2.0)
    >>> seconds.cell().value.buckets
    (0, 0, 1, 0)
    """

    def __init__(self, name: str, limits: Sequence[float], labels: Sequence[str] = ()) -> None:
        limits = tuple(map(float, limits))
        if not all(low < high for low, high in itertools.pairwise((-math.inf, *limits))):
            raise InvalidValueError(f"The limits of a sampler must rise, unlike {limits}.")
        super().__init__(name, labels, Histogram(limits, (0,) * (len(limits) + 1)), SamplerCell)

    @staticmethod
    def exponential_limits(scale: float, growth: float, count: int) -> list[float]:
        """The limits `scale * growth**i`, for each i below `count`."""
        if not (scale > 0 and growth > 1 and count > 0):
            raise InvalidValueError("Exponential limits need scale > 0, growth > 1 and count > 0.")
        return [scale * growth**i for i in range(count)]


class Reader:
    """Reads the metric of this name, counting from now.

    >>> traces = tl.runtime.Reader("/tapelib/traces")
    >>> _ = tl.function(np.sin)(1.0)
    >>> traces.read(), traces.delta(), traces.delta()
    (1, 1, 0)
    """

    def __init__(self, name: str) -> None:
        if name not in _METRICS:
            raise InvalidValueError(f"There is no metric {name!r}. There are: {sorted(_METRICS)}.")
        self._metric = _METRICS[name]
        self._first = {labels: cell.value for labels, cell in self._metric._cells.copy().items()}
        self._latest = dict(self._first)

    def read(self, *labels: str) -> Any:
        """A gauge's value, or the change in any other metric since this reader was made."""
        metric = self._metric
        value = metric.cell(*labels).value
        return value if type(metric) is Gauge else value - self._first.get(labels, metric._start)

    def delta(self, *labels: str) -> Any:
        """The change in a cell since the last `delta` of it."""
        metric = self._metric
        if isinstance(metric._start, (str, bool)):
            raise InvalidTypeError(f"{metric.name} holds no number, so it has no delta. Use read.")
        with _LOCK:
            value = metric.cell(*labels).value
            before, self._latest[labels] = self._latest.get(labels, metric._start), value
        return value - before


TRACES = Counter("/tapelib/traces")
COMPILATIONS = Counter("/tapelib/compilations", ["back_end"])
COPIES = Counter("/tapelib/device_copies", ["source", "destination"])
COPIED_BYTES = Counter("/tapelib/device_copy_bytes", ["source", "destination"])
REMOTE_TASKS = Counter("/tapelib/remote_tasks", ["device"])
QUEUE_DEPTH = Gauge("/tapelib/async_queue_depth")

"""`Op`: a kernel and its derivative rules, as the recorders see them.

An op is called with its *operands*, the arrays that it may be differentiated by, and then its
*params*, such as an axis. Rules find their arguments in one flat tuple,

    saved = (out, *params, *operands)

in which the tape has put None for every array that the rules it needs do not read.
`tapelib.ops.declaring.declare` builds ops from plain formulas.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

from tapelib.core.chain import Monitor
from tapelib.core.keys import Key

# A raw NumPy array or scalar, a Python number, or a Tensor: rules are written for all of them.
Array = Any
Values = tuple[Array, ...]
Params = tuple[Any, ...]
Saved = tuple[Any, ...]
OUT = 0

# pull(cotangent, saved, the operand's key) gives the operand's share of the cotangent, or None.
# The backward walk then sums it over broadcast axes and casts it to the operand's dtype.
Pull = Callable[[Any, Saved, Key], Any]

# Which elements of the operands reach which of the output, for sparse Jacobians. An op states this
# only where its batching rule says something else, or too little:
# - "gather": each output element is a copy of an element of the one operand;
# - "scatter": each operand element goes into one output element, so the transposes gather;
# - "scan": each output element reads those up to its own place, along the batching rule's axis;
# - the others are the ops of those names, and the three of `tapelib.ops.arrays.indexing`.
Reach = Literal["gather", "scatter", "scan", "matmul", "convolution", "read", "write", "add"]


# What passes, back ends and checks know of an op beyond its rules.
Trait = Literal[
    "raises",  # It raises for some numbers, so a program may run it just to find out.
    "moves",  # It makes no new numbers.
    "checks",  # Its only effect is to raise or to warn, so it may be moved past another such.
    "holds steps",  # It is a loop or a branch, whose rules are transforms of its bodies.
    "restates",  # It gives its first operand as it is, under another key or on another device.
    "view",  # Its result may share the memory of its operand.
    "fresh",  # Its result is always a new array, as that of an elementwise op is unless a "view".
    "reorders",  # Its result may be out of C order although its operand is not.
    "copies",  # It works element by element, but lays out its result as a copy and not as a ufunc.
    "gives array",  # A result without axes is an array, and not a scalar.
    "keeps kind",  # It is that if its operand is.
    "additive",  # It is elementwise and linear in all its operands together.
    "passes NaN",  # An entry of the result is NaN if one that it depends on is, as if linear.
    "zero wins",  # The same but for a factor of zero; see `ops.declaring.zero_wins`.
    "stairs",  # It is constant between its jumps.
    "steps",  # It is so too, and jumps only at zero, where it has a convention.
    "saw",  # It rises between its jumps.
    "flips",  # It may jump where its result changes sign.
]
Traits = Collection[Trait]


class Plan(NamedTuple):
    """What the tape does for one choice of tracked operands."""

    # An operand's position and its rule. None stands for the rule that passes the cotangent on.
    steps: tuple[tuple[int, Pull | None], ...]
    keeps_out: bool
    keeps_operand: tuple[bool, ...]


class Op:
    """An op without a derivative. Subclasses add the rules."""

    differentiable = False
    traits: Traits = ()
    # True if the kernel returns a tuple of arrays.
    several_outputs = False
    # True if the rules run the user's code.
    custom = False
    # True if it can raise or warn on purpose, or run the user's code. A graph never drops it.
    has_effects = False
    # True if its kernel needs objects of this process, so that no other device can run it.
    stays_on_host = False
    # For a rule that runs a whole function: the size of the largest array in that.
    working_size = 0
    # For fingerprints of an op that stands for the user's code: a weak reference to the key with
    # which it made each output, and the constants that its derivative depends on as well.
    origins: Sequence[Any] = ()
    details: Sequence[Any] = ()
    # Set, along with `custom`, on the stand-ins that a monitor leaves on a tape.
    monitor: Monitor | None = None
    # Work that all the pulls share: common(cotangent, saved) gives them their first argument.
    common: Callable[..., Any] | None = None
    # True for an op that stands for many. Its `common` gets None for the outputs that have no
    # cotangent, and as a third argument the steps that the walk will take.
    selective = False
    # The operand whose pull returns the cotangent's own buffer, possibly after writing to it.
    hands_down: int | None = None
    # How to run it on many examples at once, or None for a loop; see `ops.declaring.batching`.
    batch: Callable[[Any], Any] | None = None
    reach: Reach | None = None
    # infer(operands, params) gives the types of its results; see `tapelib.ops.results.inference`.
    infer: Callable[[Sequence[Any], Params], tuple[Any, ...]] | None = None
    # singularity(*saved) gives the entries at which it has no derivative, or None; see
    # `ops.elementwise.singularities`. Unless it `is_steep` there, first derivatives are safe.
    singularity: Callable[..., Any] | None = None
    is_steep = False
    # For an op that stands for a function: unfold(recorder, operands) runs that op by op.
    unfold: Callable[..., Any] | None = None
    # True if that takes no more memory than the function's own text or graph does.
    is_short = False
    # True if it only chooses among its operands' entries, so that a zero slope stays zero nearby.
    selects = False
    # in_machine_code(types, *params) gives a function of its operands to trace in its place, which
    # gives a list and compiles better, or None.
    in_machine_code: Any = None
    # Takes the place of `Batcher.process` for an op that needs to know the batcher itself.
    meets_batcher: Callable[..., Any] | None = None

    def __init__(self, name: str, kernel: Callable[..., Any], param_count: int = 0) -> None:
        self.name = name
        # The fast paths, which seldom see large arrays, use the second.
        self.kernel = self.small_kernel = kernel
        self.param_count = param_count
        self._plans: dict[tuple[bool, ...], Plan] = {}
        # For `FastWalk`, which finds instance attributes soonest. An op is plain if the walk has
        # nothing to do but call its pulls. A shortcut replaces a pull when operand and output are
        # real and alike and zero need not win: it is a quicker pull, or the place of the partial.
        self.plain = False
        self.shortcuts: list[Pull | int | None] | None = None
        # For the fast paths, as plain tuples: the plans for the first, second and both operands.
        self.quick_plans: list[tuple[Any, ...]] = []

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def is_indexing(self) -> bool:
        """Whether its params are `(window, index, flag)`; see `ops.arrays.indexing`."""
        return self.reach in ("read", "write", "add")

    def pull(self, position: int) -> Pull | None:
        raise NotImplementedError

    def reads(self, position: int) -> Collection[int]:
        """The places in `saved` that the pull of this operand reads."""
        raise NotImplementedError

    def operands_behind(self, outputs: Sequence[bool]) -> Sequence[bool]:
        """For a `selective` op, the operands that a cotangent of these outputs can reach."""
        raise NotImplementedError

    def has_linear_rule(self, values: Values, params: Params, results: Values) -> bool:
        """False if its reverse rule is, or holds, one of the user's that clips, say."""
        return True

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Any:
        """The output's tangent, given the output's key and None for operands that have none.

        With several outputs, both `out` and the result are sequences.
        """
        raise NotImplementedError

    def plan(self, tracked: tuple[bool, ...]) -> Plan:
        plan = self._plans.get(tracked)
        if plan is None:
            self.plain = not (self.several_outputs or self.common or self.hands_down is not None)
            positions = [position for position, flag in enumerate(tracked) if flag]
            places = {place for position in positions for place in self.reads(position)}
            first_operand = 1 + self.param_count
            plan = Plan(
                tuple((position, self.pull(position)) for position in positions),
                OUT in places,
                tuple(first_operand + position in places for position in range(len(tracked))),
            )
            # An op with many operands, such as `stack`, has too many combinations to remember.
            if len(tracked) <= 4:
                self._plans[tracked] = plan
        return plan

"""What gradient_norm.grad is: one number, the queue's L2 norm, that stands in for all its elements.

Code that goes through a model's parameters treats it as one more gradient, so each operator is
given the meaning that it has for the tables' real gradient:

    reading it                  gives the norm
    scaling, and the L2 norm    need only the norm, so the step stays fused
    other element-wise changes  are made to the summed rows
    other reductions            are taken over the summed rows
    anything else               raises

What is computed from a stand-in is one too, until it has been reduced.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _callers, _torch_private
from .._torch_private import leaves_of, map_only
from ._meaning import Cell, Meaning, carry_over, joined
from ._queue import Queue

if TYPE_CHECKING:
    from ._owner import Owner

_aten: Any = torch.ops.aten
_COPIES = {"clone", "_to_copy"}
_SCALINGS = {*_COPIES, "mul", "div", "neg"}
_CONSTANTS = {"full_like", "ones_like", "zeros_like"}
# These take it for a number, or look only at its shape.
_READINGS = {"_local_scalar_dense", "_pin_memory", "allclose", "equal", "is_nonzero", "is_pinned"}
_NORMS = {"linalg_vector_norm", "norm"}
# For these, one zero does for all the rows that have no gradient.
_EXTREMES = {"all", "amax", "amin", "aminmax", "any", "max", "min"}
_REDUCTIONS = {
    *_NORMS,
    *_EXTREMES,
    *("count_nonzero", "dot", "logsumexp", "mean", "median", "nanmedian", "nansum", "prod"),
    *("histc", "std", "std_mean", "sum", "var", "var_mean"),
}


class StandIn(Tensor):
    """A tensor without memory, whose operators all go through _Call."""

    _cell: Cell
    __torch_function__ = _torch_private.no_torch_function  # type: ignore[assignment]

    @classmethod
    @_torch_private.outside_graphs
    def __torch_dispatch__(
        cls, operator: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        first = next(each for each in leaves_of((arguments, options)) if type(each) is cls)
        with first._cell.owner.lock:
            return _Call(operator, arguments, options or {}, first._cell.owner).run()

    def _meaning(self) -> Meaning | Tensor:
        found = self._cell.meaning()
        if isinstance(found, Tensor):
            return found.view(self.shape)
        return found._replace(value=found.value.view(self.shape))

    def _value(self) -> Tensor:
        return _value_of(self._meaning())

    # These go round the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value)

    def numel(self) -> int:
        """The tables' gradient has another size: see _norm_values.py."""
        if self._cell.queue is not None and _callers.is_read_by_user():
            self._cell.queue.has_given_number = True
        return Tensor.numel(self)

    def tolist(self) -> Any:
        return self._value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._value().clone().numpy(force=force)
        array.flags.writeable = False  # a change would be lost
        return array

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self._value())

    def __format__(self, specification: str) -> str:
        return format(self._value(), specification)

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._value().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


_torch_private.allow_in_foreach(StandIn)


def _new(cell: Cell, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    made: StandIn = _torch_private.make_wrapper(StandIn, shape, dtype, device)
    made._cell = cell
    if cell.queue is not None:
        cell.queue.add_reader(made)
    return made


def for_queue(owner: "Owner", queue: Queue) -> Tensor:
    """Returns a stand-in for the queue. The norm is not measured until it is used."""
    return _new(Cell(owner, queue, None), (1,), torch.float32, queue.device)


def assign(owner: "Owner", given: Tensor) -> None:
    """Carries out `gradient_norm.grad = given`."""
    if type(given) is StandIn:
        meaning = given._meaning()
        if isinstance(meaning, Meaning):
            owner.restore(meaning.sources[0][1])
        if owner.queue is None:
            raise owner.refuse("a gradient that is gone, or is another's, cannot be assigned")
        if given._cell.queue is not owner.queue:
            carry_over(owner, owner.queue, meaning)
    elif owner.queue is None:
        owner.assigned_norm = given  # harmless if the weight is given a gradient too
    elif given.any():
        raise owner.refuse("this gradient cannot be carried over to the rows")
    else:
        owner.queue.drop()


class _Call:
    """One operator, with a stand-in among its arguments."""

    def __init__(self, operator: Any, arguments: Any, options: Any, owner: "Owner") -> None:
        self.operator, self.arguments, self.options, self.owner = (
            operator,
            arguments,
            options,
            owner,
        )
        self.space, _, self.name = _torch_private.name_of(operator).partition("::")
        self.is_in_place = self.name.endswith("_") and not self.name.endswith("__")
        self.stem = self.name.removesuffix("_") if self.is_in_place else self.name
        self.stand_ins = [each for each in leaves_of((arguments, options)) if type(each) is StandIn]

    def run(self) -> Any:
        first = self.arguments[0]
        if self.space != "aten":
            return self._run_foreign()
        if self.operator is _torch_private.unscale:
            return self._unscale()
        if self.name.startswith("_foreach_"):
            return self._for_each()
        if torch.is_inference_mode_enabled():  # which leaves composite operators whole
            result = self.operator.decompose(*self.arguments, **self.options)
            if result is not NotImplemented:
                return result
        if any(type(each) is StandIn for each in self.options.values()) and "out" in self.options:
            raise self.owner.refuse(f"the gradient cannot be the `out` of {self.name}")
        if self.is_in_place:
            return self._change(first) if type(first) is StandIn else self._write_elsewhere(first)
        if self.operator.is_view or self.name == "_unsafe_view":
            return self._view(first)
        if self.name in _REDUCTIONS and not self._is_element_wise():
            return self._reduce(first)
        is_maker = self.name.endswith("_like") or self.name.startswith("new_")
        if self.name in _READINGS or (is_maker and self.name not in _CONSTANTS):
            return self._on_values()
        found = self._meaning()
        if isinstance(found, Meaning) and self.name in ("cat", "stack") and found.is_past():
            if not any(map(_is_plain, first)):  # the norms of earlier steps
                return found.value
        return map_only(Tensor, lambda value: self._wrap(found, value), _value_of(found))

    def _wrap(self, found: Any, value: Tensor) -> Tensor:
        cell = Cell(self.owner, None, found if isinstance(found, Meaning) else value)
        return _new(cell, value.shape, value.dtype, value.device)

    def _on(self, replace: Callable[[Any], Tensor]) -> Any:
        """Calls the operator with each stand-in replaced by a tensor. It changes no stand-in."""
        arguments, options = map_only(StandIn, replace, (self.arguments, self.options))
        if self.is_in_place and type(self.arguments[0]) is StandIn:
            arguments = (arguments[0].clone(), *arguments[1:])
        return self.operator(*arguments, **options)

    def _on_values(self) -> Any:
        return self._on(StandIn._value)

    def _is_element_wise(self) -> bool:
        twins: Any = getattr(_aten, self.stem, None) if self.is_in_place else None
        overloads = [getattr(twins, each) for each in twins.overloads()] if twins else []
        return any(torch.Tag.pointwise in each.tags for each in (self.operator, *overloads))

    def _is_the_norm(self, tensor: Any) -> bool:
        norm = self.owner.norm
        if norm is None or not _is_plain(tensor) or tensor.device != norm.device:
            return False
        return bool(tensor.is_set_to(norm))

    def _meaning(self) -> Any:
        """Returns the result's Meaning, or a plain value if it means nothing for the elements."""
        meanings = {id(each): each._meaning() for each in self.stand_ins}
        value = self._on(lambda each: _value_of(meanings[id(each)]))
        known = {key: each for key, each in meanings.items() if isinstance(each, Meaning)}
        if len(known) < len(meanings):
            return value
        first, *_ = parts = [known[id(each)] for each in self.stand_ins]
        sources = [source for each in parts for source in each.sources]
        if self.name in ("cat", "stack"):
            operands = [known.get(id(each), each) for each in self.arguments[0]]
            keeps = first.keeps if all(each.keeps == first.keeps for each in parts) else None
            return Meaning(value, lambda whole: joined(operands, whole), sources, keeps)
        if not (self.stem in _COPIES or self.stem in _CONSTANTS or self._is_element_wise()):
            raise self.owner.refuse(f"{self.name} needs the gradient's elements")

        others = [each for each in leaves_of((self.arguments, self.options)) if _is_plain(each)]
        if any(map(self._is_the_norm, others)):
            raise self.owner.refuse("gradient_norm cannot take the weight's part in arithmetic")
        is_product = self.stem in ("mul", "div")
        is_square = (self.stem == "mul" and len(parts) == 2 and _are_same(*self.stand_ins)) or (
            self.stem == "pow" and _equals(self.arguments[1], 2)
        )
        # A tensor of the stand-in's own shape has values for the number, not for the elements.
        if any(each.numel() != 1 or (each.dim() and not is_product) for each in others):
            return value
        # One may be meant as the norm, or they may be of different gradients.
        is_unclear = is_product and len(parts) == 2 and not is_square
        is_unclear &= not any(each.dtype is torch.bool for each in self.stand_ins)
        if is_unclear or len({tuple(id(q) for _, q, _ in each.sources) for each in parts}) > 1:
            return Meaning(value, self._refuse_elements, sources, None)

        def elements(whole: bool) -> Tensor:
            result: Tensor = self._on(lambda each: known[id(each)].elements(whole))
            return result.flatten()

        is_scaling = (
            (self.stem in _SCALINGS or self.stem == "zeros_like")
            and len(parts) == 1
            and value.is_floating_point()
            and not self.options.get("rounding_mode")
            and (self.stem != "div" or type(self.arguments[0]) is StandIn)
        )
        if is_scaling:
            product = None if first.product is None else self._on(lambda _: first.product)  # type: ignore[arg-type, return-value]
            return Meaning(value, elements, first.sources, first.keeps, product)
        keeps = None
        if first.keeps == "norm":
            keeps = "sum" if is_square else "norm" if self.stem == "abs" else None
        return Meaning(value, elements, first.sources, keeps)

    def _refuse_elements(self, _whole: bool) -> Tensor:
        raise self.owner.refuse(f"{self.name} of two gradients needs their elements")

    def _reduce(self, first: Any) -> Any:
        """Reduces the number where that gives the elements' result too, and else the elements."""
        meanings = [each._meaning() for each in self.stand_ins]
        meaning = meanings[0]
        if not isinstance(meaning, Meaning) or (meaning.is_past() and self.name in ("all", "any")):
            return self._on_values()
        if self.name == "dot":
            if not (len(meanings) == 2 and _are_same(*self.stand_ins)):
                raise self.owner.refuse("this product needs the gradient's elements")
            return (first * first).sum()
        order = self.arguments[1] if len(self.arguments) > 1 else 2
        is_l2 = self.name in _NORMS and (order is None or _equals(order, 2))
        if meaning.keeps == ("norm" if is_l2 else "sum" if self.name == "sum" else ""):
            return self._on_values()
        if self.name not in ("histc", "std", "var"):
            if leaves_of(result := self._on_values())[0].numel() > 1:
                return result
        adds_nothing = meaning.keeps is not None and self.name in (*_NORMS, "sum", "count_nonzero")
        elements = meaning.elements(not (adds_nothing or self.name in _EXTREMES))
        # Along the one dimension that is longer than 1, or else the last.
        long = [dim for dim, size in enumerate(first.shape) if size > 1] or [first.dim() - 1]
        shape = [-1 if dim == long[0] else 1 for dim in range(first.dim())] or [-1]
        return self._on(lambda _: elements.view(shape))

    def _view(self, first: StandIn) -> Any:
        """Makes a view, which shares the stand-in's Cell and so does not measure the norm."""
        shaped = self._on(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"))
        views = leaves_of(shaped)
        if any(each.numel() != first.numel() or each.dtype != first.dtype for each in views):
            return map_only(Tensor, lambda value: self._wrap(value, value), self._on_values())
        return map_only(
            Tensor, lambda each: _new(first._cell, each.shape, each.dtype, first.device), shaped
        )

    def _change(self, target: StandIn) -> StandIn:
        """Runs an operator that writes a stand-in in place, and so changes the gradient."""
        cell, queue = target._cell, target._cell.queue
        if self.name == "index_put_" and len(indices := self.arguments[1]) == 1:
            if type(indices[0]) is StandIn and indices[0].dtype is torch.bool:
                return target.masked_fill_(indices[0], self.arguments[2])  # type: ignore[return-value]
        if queue is not None and not queue.is_open:
            if queue.is_densified or self.owner.queue is not None:
                raise self.owner.refuse("the gradient has moved since this was read; read it again")
        zeroes = self.name == "zero_" or (self.name == "fill_" and _equals(self.arguments[1], 0))
        if queue is None or not queue.is_open:
            is_set = self.name in ("copy_", "fill_", "zero_")
            cell.queue, cell.fixed = None, self._copied() if is_set else self._meaning()
        elif zeroes:
            queue.drop()
        elif self.name == "copy_":
            assign(self.owner, self.arguments[1])
        else:
            carry_over(self.owner, queue, self._meaning())
        return target

    def _copied(self) -> Any:
        source = self.arguments[1] if self.name == "copy_" else None
        return source._meaning() if type(source) is StandIn else self._on_values()

    def _write_elsewhere(self, target: Any) -> Any:
        """Runs an operator that reads a stand-in and writes an ordinary tensor."""
        if self._is_the_norm(target):
            raise self.owner.refuse("a step by hand would move gradient_norm, and not the tables")
        # A step by hand may go through a buffer, so the next backward pass checks the norm's value.
        if self.owner.norm is not None and self.owner.norm_before is None:
            self.owner.norm_before = self.owner.norm.detach().clone()
        return self._on_values()

    def _run_foreign(self) -> Any:
        """Runs an operator from outside ATen, such as a collective, which may write anything."""
        for each in self.stand_ins:
            if each._cell.queue is not None and each._cell.queue.is_open:
                raise self.owner.refuse(f"{self.space}::{self.name} needs the gradient's elements")
            each._cell.queue, each._cell.fixed = None, each._value().clone()
        return self._on_values()

    def _unscale(self) -> None:
        """Runs GradScaler's check on the norm, which is finite only if every element is."""
        gradients, found_inf, inverse_scale = self.arguments
        norms = [each._value().clone() if type(each) is StandIn else each for each in gradients]
        self.operator(norms, found_inf, inverse_scale)
        for each in self.stand_ins:
            each.mul_(inverse_scale)

    def _for_each(self) -> Any:
        """Goes through the stand-ins one at a time, and the other tensors together."""
        lists = [each for each in self.arguments if isinstance(each, list)]
        places = range(len(lists[0]))
        alone = {k for k in places if any(type(each[k]) is StandIn for each in lists)}
        rest = [k for k in places if k not in alone]
        name = {"norm": "linalg_vector_norm"}.get(name := self.name.removeprefix("_foreach_"), name)
        if alone and not hasattr(_aten, name):
            raise self.owner.refuse(f"{self.name} needs the gradient's elements")

        def picked(pick: Callable[[list[Any]], Any]) -> list[Any]:
            return [pick(each) if isinstance(each, list) else each for each in self.arguments]

        results = {
            k: getattr(_aten, name)(*picked(lambda each, k=k: each[k]), **self.options)  # type: ignore[misc]
            for k in sorted(alone)
        }
        if rest:
            arguments = map_only(StandIn, StandIn._value, picked(lambda x: [x[k] for k in rest]))
            results |= zip(rest, self.operator(*arguments, **self.options) or (), strict=False)
        return None if self.is_in_place else [results[k] for k in places]


def _value_of(found: Meaning | Tensor) -> Tensor:
    return found.value if isinstance(found, Meaning) else found


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) is not StandIn


def _equals(value: object, number: int) -> bool:
    return isinstance(value, int | float) and value == number


def _are_same(first: StandIn, second: StandIn) -> bool:
    return first._cell is second._cell or (
        first._cell.queue is not None and first._cell.queue is second._cell.queue
    )

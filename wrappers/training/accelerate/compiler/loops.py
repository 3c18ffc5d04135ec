"""The C++ text of one loop over tensors. Loops that differ only in their long sizes share a text, to compile less."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64",
    torch.int32: "int",
    torch.uint8: "uint8",
    torch.bool: "bool",
}
_STORED = TYPES | {torch.bool: "uint8"}  # GCC does not load bools with vector instructions
_WORTH_A_VECTOR = 16  # a shorter sum is quicker one by one
_UNROLLED = 64  # a row up to this long is worth a loop of its own


class Loop(NamedTuple):
    """The body of `int kernel(void** p)`, which returns 1 if it fails, and the tensors that `p` points to."""

    body: str
    tensors: list[Tensor]


def loop(
    statement: str,
    shape: Sequence[int],
    operands: dict[str, Tensor | float],
    setup: str = "",
    independent: bool = True,
) -> list[Loop]:
    """Run `statement` at each position of `shape`, with each operand's name standing for its entry there.

    Operands are broadcast, and the first sets the order. Those with a single entry, unless they are assigned to or have
    their address taken, are read once, and `setup` may use them. Numbers go into tensors, so that other settings give
    the same text. If an operand named `total` is broadcast, the statement must add to it, or not be `independent`.
    The statement can set `failed`.
    """
    if 0 in shape:
        return []
    tensors = {name: _as_tensor(value) for name, value in operands.items()}
    in_memory = re.findall(r"&(\w+)", statement) + re.findall(r"(\w+) [-+]?= ", statement)
    moving = {name: each for name, each in tensors.items() if each.numel() > 1 or name in in_memory}
    axes = _axes(shape, [each.expand(*shape) if shape else each for each in moving.values()])
    counts, steps, numbers = _spelled(axes)
    entries = {name: f"{name}[{_index(steps, column)}]" for column, name in enumerate(moving)}

    lines = ["int64 failed = 0;"]
    lines += [f"const int64 n{n} = ((int64*)p[{len(tensors)}])[{n}];" for n in range(len(numbers))]
    for number, (name, each) in enumerate(tensors.items()):
        pointer = f"({_STORED[each.dtype]}*)p[{number}]"
        lines.append(f"auto {name} = {pointer};" if name in moving else f"const auto {name} = *{pointer};")
    *outer, inner = (f"for (int64 i{axis} = 0; i{axis} < {count}; i{axis}++)" for axis, count in enumerate(counts))
    before, after, pragma = "", "", "#pragma omp simd" * independent
    size, strides = axes[-1]
    if "total" in moving and not strides[list(moving).index("total")]:  # keep it in a register
        before, after, entries["total"] = f"auto sum = {entries['total']};", f"{entries['total']} = sum;", "sum"
        pragma = "#pragma omp simd reduction(+: sum)" * (independent and size >= _WORTH_A_VECTOR)
    for column, name in enumerate(moving):
        if name not in in_memory and not strides[column]:  # or the compiler would read it anew after every store
            before, entries[name] = f"{before} const auto {name}_here = {entries[name]};", f"{name}_here"
    statement = re.sub(r"\w+", lambda word: entries.get(word[0], word[0]), statement)
    lines += [setup, *outer, "{", before, pragma, f"{inner} {{ {statement}; }}", after, "}", "return failed;"]
    return [Loop("\n".join(filter(None, lines)), [*tensors.values(), *[torch.tensor(numbers)] * bool(numbers)])]


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)


def _axes(shape: Sequence[int], tensors: list[Tensor]) -> list[tuple[int, list[int]]]:
    """Each axis's size and every tensor's stride on it, outermost first. Axes that follow on in memory become one."""
    axes = [(size, [each.stride(axis) for each in tensors]) for axis, size in enumerate(shape) if size > 1]
    merged: list[tuple[int, list[int]]] = []
    for size, strides in sorted(axes, key=lambda axis: axis[1], reverse=True):
        follows = merged and merged[-1][1] == [size * stride for stride in strides]
        merged.append((size * merged.pop()[0] if follows else size, strides))
    return merged or [(1, [0] * len(tensors))]


def _spelled(axes: list[tuple[int, list[int]]]) -> tuple[list[str], list[list[str]], list[int]]:
    """Sizes and strides as text, and the numbers behind its n0, n1 and so on. It keeps what vectors depend on."""
    numbers: list[int] = []

    def named(number: int) -> str:
        numbers.append(number)
        return f"n{len(numbers) - 1}"

    *outer, inner = (size for size, _ in axes)
    is_whole = inner % _WORTH_A_VECTOR == 0 and (not outer or inner > _UNROLLED)
    counts = [*map(named, outer), f"{_WORTH_A_VECTOR} * {named(inner // _WORTH_A_VECTOR)}" if is_whole else str(inner)]
    return counts, [[named(each) if each > 1 else str(each) for each in strides] for _, strides in axes], numbers


def _index(steps: list[list[str]], column: int) -> str:
    return " + ".join(f"i{axis} * {each[column]}" for axis, each in enumerate(steps) if each[column] != "0") or "0"

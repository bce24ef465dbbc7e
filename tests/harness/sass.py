"""Finds races in Hopper's machine code, where a product runs on while later instructions are issued."""

import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([\w.]+)\s*([^;]*?)\s*;")


def _registers(first, count):
    return frozenset(range(int(first), int(first) + count))


def _written(name, operands):
    if not (found := re.match(r"(?:P[T\d], )?R(\d+)\b", operands)) or name.startswith(("ST", "RED", "HGMMA")):
        return frozenset()
    four, two = re.search(r"\.128|^LDSM.*\.4$", name), re.search(r"\.64|\.WIDE|^CS2R$|^LDSM.*\.2$", name)
    return _registers(found[1], 4 if four else 2 if two else 1)


def races(sass):
    """The instructions, on any path, that write a register from which an unfinished HGMMA takes its left operand."""
    code = {int(address, 16): rest for address, *rest in _INSTRUCTION.findall(sass)}
    if not any(name.startswith("HGMMA") for _, name, _ in code.values()):
        return []
    found, seen, paths = set(), set(), [(0, (frozenset(),))]
    while paths:
        address, groups = state = paths.pop()  # the operands of each committed group, and last those of the open one
        if state in seen or address not in code:
            continue
        seen.add(state)
        condition, name, operands = code[address]
        if name.startswith("HGMMA"):
            left = re.match(r"R\d+, R(\d+)", operands)
            groups = (*groups[:-1], groups[-1] | (_registers(left[1], 4) if left else frozenset()))
            groups = (*groups[-15:], frozenset()) if "gsb" in operands else groups
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif any(_written(name, operands) & group for group in groups):
            found.add(f"{address:x}: {name} {operands}")
        if name.startswith("BRA"):
            paths.append((int(operands.split()[-1], 16), groups))
        if condition or "," in operands or not name.startswith(("BRA", "EXIT")):
            paths.append((address + 16, groups))
    return sorted(found)

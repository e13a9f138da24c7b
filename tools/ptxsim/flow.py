"""Orders an entry's code, and finds where lanes that a branch has parted meet again.

The core always runs the lanes with the lowest PC. Blocks are put in topological order, each loop in
one piece with a single jump back at its end, so lanes meet at the first block that they have in
common. Each branch also gets its immediate post-dominator, the first block that they must share.
"""

from collections.abc import Iterator
from itertools import pairwise

from .native import C, Step

Graph = dict[int, list[int]]  # A block is known by the index of its first instruction.
_BRA = C["BRA"]
_ENDS = {_BRA, C["EXIT"], C["TRAP"]}


def arrange(code: list[Step]) -> list[Step]:
    """`code` must end with an exit. The jumps that are added cost nothing and are not counted."""
    ends = {k for k, step in enumerate(code) if step.op in _ENDS}
    targets = [step.target for step in code if step.op == _BRA]
    stops = dict(pairwise(sorted({0, *targets, *(k + 1 for k in ends)})))
    falls = {start: stop for start, stop in stops.items() if code[stop - 1].guard or stop - 1 not in ends}
    successors: Graph = {start: [falls[start]] if start in falls else [] for start in stops}
    for start, stop in stops.items():
        if code[stop - 1].op == _BRA:
            successors[start].append(code[stop - 1].target)
    order = _reverse_postorder(successors)
    predecessors: Graph = {block: [] for block in order}
    for block in order:
        for following in successors[block]:
            predecessors[following].append(block)

    result: list[Step] = []
    places: dict[int, int] = {}
    for block, following in pairwise([*_nested(order, predecessors), len(code)]):
        places[block] = len(result)
        if block < 0:
            result.append(Step(_BRA, code[~block].line, target=~block))
            continue
        result += code[block : stops[block]]
        if result[-1].op == _BRA:
            result[-1].join = block
            if result[-1].target in places:
                result[-1].target = ~result[-1].target
        if block in falls and falls[block] != following:
            target = ~falls[block] if falls[block] in places else falls[block]
            result.append(Step(_BRA, result[-1].line, target=target))
    joins = _post_dominators(order, successors)
    for step in result:
        if step.op == _BRA:
            step.target, step.join = places[step.target], places.get(joins.get(step.join, len(code)), -1)
    return result


def _reverse_postorder(successors: Graph) -> list[int]:
    order, seen, stack = [], {0}, [(0, reversed(successors[0]))]
    while stack:
        unseen = next((block for block in stack[-1][1] if block not in seen), None)
        if unseen is None:
            order.append(stack.pop()[0])
        else:
            seen.add(unseen)
            stack.append((unseen, reversed(successors[unseen])))
    return order[::-1]


def _nested(order: list[int], predecessors: Graph) -> Iterator[int]:
    """The blocks with each loop kept together, and `~head` after a loop for its jump back."""
    left = set(order)
    for head in order:
        if head not in left:
            continue
        loop, pending = set[int](), [head]
        while pending:
            found = left.intersection(predecessors[pending.pop()]) - loop
            loop |= found
            pending += found
        left -= {head, *loop}
        yield head
        if loop:
            yield from _nested([block for block in order if block in loop and block != head], predecessors)
            yield ~head


def _post_dominators(order: list[int], successors: Graph) -> dict[int, int]:
    """The immediate one, for each block that has any. Sets of blocks are bit masks."""
    bits = {block: 1 << k for k, block in enumerate(order)}
    after, before = dict.fromkeys(order, -1), dict[int, int]()
    while after != before:
        before = dict(after)
        for block in reversed(order):
            common = -1 if successors[block] else 0
            for following in successors[block]:
                common &= after[following]
            after[block] = common | bits[block]
    owners = {mask: block for block, mask in after.items()}
    return {block: owners[rest] for block in order if (rest := after[block] & ~bits[block]) in owners}

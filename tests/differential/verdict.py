"""The property: what the filter must not do, given how the same trace went with no filter."""

from differential.traces import SETTLED_MESSAGES


def _total(turns, what):
    return sum(getattr(turn, what) for turn in turns)


def stayed_calm(trace, plain):
    return trace.is_calm and not _total(plain, "failures")


def harms(trace, plain, filtered):
    pairs = list(zip(plain, filtered, strict=True))
    found = {"lost reply": any(theirs.is_whole and not ours.is_whole for theirs, ours in pairs)}
    if stayed_calm(trace, plain):
        found["extra load"] = _total(filtered, "loads") > _total(plain, "loads")
        found["extra eviction"] = _total(filtered, "evictions") > _total(plain, "evictions")
        found["lost layer"] = any(ours.layers < theirs.layers for theirs, ours in pairs)
    if not trace.is_calm:
        last = slice(-SETTLED_MESSAGES, None)
        found["does not settle"] = not _total(plain[last], "failures") and _total(filtered[last], "was_moved") > 0
    return [harm for harm, happened in found.items() if happened]

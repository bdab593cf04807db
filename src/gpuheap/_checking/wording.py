"""What a finding says: of an error, and of copies and blocks that a program could do without."""

import re

from gpuheap._analysis.findings import Finding, Mention
from gpuheap._base.sizes import format_size
from gpuheap._base.text import counted, in_blocks
from gpuheap._checking.evidence import Block, CallSite, Tally

LIVE_RACES = "race-with-write", "write-in-race", "unsampled-race"
HOST_RACES = "host-changed", "host-freed", "host-unordered", "host-unawaited"
KINDS = {
    **dict.fromkeys(["overrun", "underrun", "overread", "refused-range", "fault"], "out-of-bounds"),
    **dict.fromkeys(["guard-read", "guard-write", "guard-access"], "out-of-bounds"),
    **dict.fromkeys(["stale-write", "stale-read", "refused-stale"], "use-after-free"),
    **dict.fromkeys(["trap", "replay"], "use-after-free"),
    **dict.fromkeys(["invalid-free", "driver-free"], "invalid-free"),
    "double-free": "double-free",
    "unwritten": "uninitialized",
    **dict.fromkeys(["race", *LIVE_RACES], "stream-race"),
    **dict.fromkeys(HOST_RACES, "host-race"),
    "lost": "leak",
}

_LONGEST_NAME = 60
_VERBS = {
    **dict.fromkeys(["overrun", "underrun", "guard-write", "stale-write"], "wrote"),
    **dict.fromkeys(["overread", "guard-read", "stale-read"], "read"),
}
_TELL_OF_STREAM = {"torch": "tensor.record_stream(stream)", "gpuheap": "buffer.used_on(stream)"}

# What was seen, and the remedy.
_COPIES = {
    "repeated-upload": (
        "The same bytes were uploaded again",
        "Upload them once, and keep them on the device.",
    ),
    "constant-upload": (
        "A constant was built on the host and uploaded",
        "Fill the memory on the device.",
    ),
    "round-trip": (
        "Data went down to the host and back up unchanged",
        "Keep it on the device, or copy it there.",
    ),
    "pageable-copy": (
        "An asynchronous copy used pageable memory, and so held up the host",
        "Pin the host's side.",
    ),
}
_FEWEST_REPEATS = 2


def kernel_name(demangled: str) -> str:
    """Without the tags that Numba puts in its symbols."""
    return re.sub(r"\[abi:[^\]]*\]", "", demangled)


def message(tally: Tally) -> str:
    block = tally.block
    text = _without_block(tally) if block is None else _about_block(tally, block)
    return f"{text} It happened to {tally.blocks:,} blocks." if block and tally.blocks > 1 else text


def _without_block(tally: Tally) -> str:
    if tally.what == "invalid-free":
        return f"The program tried to free {tally.begin:#x}, which is in no block."
    if tally.what in HOST_RACES:
        return _about_pinned_memory(tally)
    who = "One of the suspects" if tally.suspects else _who(tally.culprit)
    hint = "" if tally.culprit else " --precise names the kernel."
    return f"{who} touched an address with no memory, and killed the context.{hint}"


def _about_pinned_memory(tally: Tally) -> str:
    noun = "fill" if tally.culprit and tally.culprit.kind == "fill" else "copy"
    copy = f"this {noun} of {counted(tally.end - tally.begin, 'byte')}"
    if tally.what == "host-unordered":
        return (
            f"Nothing orders {copy} after work on another stream that uses the same pinned "
            "memory, and one of them writes it. Make this stream wait for that one."
        )
    if tally.what == "host-unawaited":
        return (
            f"The program never waited for {copy} to the host, and has freed its target. If it "
            "read that, the data may not have arrived. Synchronize the stream before the read."
        )
    if tally.what == "host-freed":
        return (
            f"The pinned memory of {copy} was freed before the program had waited for the copy. "
            "Keep it until then."
        )
    doubt = " Queued work may have done that, or may have held the copy back for it."
    return (
        f"The pinned source of {copy} changed before the program had waited for the copy."
        f"{doubt * (not tally.sure)} "
        "Wait for an event that follows the copy first, or take new pinned memory for each copy."
    )


def _about_live_race(tally: Tally, one: str) -> str:
    later, earlier = _who(tally.culprit), _who(tally.earlier)
    other = f"{earlier[0].lower()}{earlier[1:]} on another stream"
    if tally.what == "unsampled-race":
        return (
            f"{later} and {other} both use {one}, and nothing orders them. It is not known whether "
            "either of them writes."
        )
    uses = "uses" if tally.sure else "may use"
    clash = (
        f"{later} {uses} bytes of {one} that {other} writes"
        if tally.what == "race-with-write"
        else f"{later} writes bytes of {one} that {other} {uses}"
    )
    return f"{clash}, and nothing orders them. Make the later one's stream wait for the other."


def _about_block(tally: Tally, block: Block) -> str:
    who, one = _who(tally.culprit), f"a block of {counted(block.nbytes, 'byte')}"
    offset, length = tally.begin - block.begin, tally.end - tally.begin
    verb = _VERBS.get(tally.what, "touched")
    side = "before the start" if offset < 0 else "past the end"
    part = f"{counted(length, 'byte')} at offset {offset:,}"
    match tally.what:
        case "overrun" | "underrun" | "overread":
            if block.room_begin == tally.begin or block.room_end == tally.end:
                part += ", which is as far as can be seen"
            return f"{who} {verb} {side} of {one}: {part}.{_how_to_learn_who(tally)}"
        case "guard-read" | "guard-write" | "guard-access":
            return f"The program {verb} {side} of {one}, at offset {offset:,}."
        case "refused-range":
            return f"A copy or fill of {part} ran past the end of {one}, and was refused."
        case "fault":
            others = len(tally.other_blocks)
            doubt = f" That is the likeliest of the {others + 1} that it was given." * bool(others)
            doubt += " An offset of 32 bits wraps in a block of this size." * (block.nbytes > 2**31)
            return (
                f"{who} touched an address with no memory, probably outside {one}, and killed "
                f"the context.{doubt}"
            )
        case "stale-write" | "stale-read":
            return f"{who} {verb} {part} of {one} after its free.{_how_to_learn_who(tally)}"
        case "refused-stale":
            return f"A copy or fill named {part} of {one} after its free, and was refused."
        case "trap":
            return f"{who} used the address of {one} after its free, and killed the context."
        case "replay":
            doubt = " Its address may only be left over in a kernel's arguments." * (not tally.sure)
            return (
                f"A graph was replayed after the free of {one} that it uses.{doubt} Keep a "
                "graph's inputs alive for as long as the graph."
            )
        case what if what in LIVE_RACES:
            return _about_live_race(tally, one)
        case "double-free":
            return f"{one.capitalize()} was freed a second time."
        case "invalid-free":
            where = f"offset {offset:,} of {one}" if offset else f"{one} that is {block.library}'s"
            return f"The program tried to free {where}."
        case "lost":
            return f"Each turn of a loop loses {one}, which is never used again and never freed."
        case "driver-free":
            return f"CUDA was asked to free {one} that is the heap's."
        case "unwritten":
            hint = " If it is filled only in part on purpose, copy only that part." * (
                not tally.sure
            )
            some = part.capitalize() if tally.sure else f"At least {part}"
            return f"{some} of {one} went to the host, and nothing had written them.{hint}"
        case _:
            doubt = " The address may only have been at hand, and not used." * (not tally.sure)
            if block.library == "cuda":
                return (
                    f"{who} may still use {one} when another stream frees it.{doubt} Make the "
                    "stream of the free wait for that work first."
                )
            tell = _TELL_OF_STREAM.get(block.library)
            return (
                f"{who} on another stream may still use {one} when it is freed.{doubt} Make the "
                f"block's stream wait for that one first{f', or call {tell}' if tell else ''}."
            )


def halt(tally: Tally) -> str:
    """Says which launch a fault came from that was not one of a bad address."""
    calls = [tally.culprit] if tally.culprit else tally.suspects
    named = [f"{_who(call)}{f' at {call.site}' if call.site else ''}" for call in calls]
    return "".join(
        f" {each} {'was' if tally.culprit else 'may have been'} running." for each in named
    )


def _who(call: CallSite | None) -> str:
    if call is None:
        return "Something"
    if call.name is None:
        return "An upload" if call.kind == "upload" else f"A {call.kind}"
    # The finding has the whole name, which can fill a screen.
    name = kernel_name(call.name).removeprefix("void ").replace("(anonymous namespace)::", "")
    return f"The {call.kind} {(re.split(r'(?<=.)[<(]', name)[0])[:_LONGEST_NAME]}"


def _how_to_learn_who(tally: Tally) -> str:
    return " --precise tells which of the suspects." if len(tally.suspects) > 1 else ""


def advice(tally: Tally) -> Finding | None:
    if tally.block is not None:
        message = f"Nothing ever used {in_blocks(tally.total_bytes, tally.blocks)}. Do without it."
        site = tally.block.allocated_at
        return Finding("unused", "advice", message, tally.total_bytes, site, repeats=tally.blocks)
    if tally.what == "repeated-upload" and tally.sightings < _FEWEST_REPEATS:
        return None
    seen, remedy = _COPIES[tally.what]
    cost = f"{format_size(tally.total_bytes)}, {tally.nanoseconds / 1e6:,.3f} ms"
    download = tally.earlier and tally.earlier.site
    return Finding(
        kind="needless-copy",
        severity="advice",
        message=f"{seen} ({counted(tally.sightings, 'time')}, {cost}). {remedy}",
        nbytes=tally.total_bytes,
        allocated_at=tally.culprit and tally.culprit.site,
        variety=tally.what,
        repeats=tally.sightings,
        trail=(Mention("downloaded", download),) if download else (),
        seconds=tally.nanoseconds / 1e9,
    )

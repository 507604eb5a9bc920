#!/usr/bin/env python3
"""Writes the session layer as one C++ file in which mechanisms can be taken out.

usage: mutate.py OUTPUT SOURCE...

The environment variable SIM_WITHOUT names the one that a run goes without.
"""

import sys
from pathlib import Path

# A mechanism, its file, its text, and what replaces that. GONE is true while it is taken out.
MUTATIONS = [
    (
        "fencing",
        "late_writes.cpp",
        "stream_.monitor().writes_may_land();",
        "(!GONE && stream_.monitor().writes_may_land());",
    ),
    (
        "duplicate-removal",
        "stream.cpp",
        "if (has(arrival.number))",
        "if (!GONE && has(arrival.number))",
    ),
    (
        "duplicate-removal",
        "stream.cpp",
        "if (arrival.number == expected_)",
        "if (arrival.number == expected_ || (GONE && has(arrival.number)))",
    ),
    (
        "tombstones",
        "transmitter.cpp",
        "const bool gone =",
        "const bool gone = !GONE &&",
    ),
    (
        "recall",
        "exports.cpp",
        "if (confirmation && lane_open)",
        "if (!GONE && confirmation && lane_open)",
    ),
    (
        "settling",
        "late_writes.cpp",
        "owes_settling_ || op.exposed ||",
        "owes_settling_ || (!GONE && op.exposed) ||",
    ),
    (
        "awaiting-readers",
        "initiator.cpp",
        "readers_.await(*lane);",
        "if (!GONE) { readers_.await(*lane); }",
    ),
    (
        "awaiting-readers",
        "initiator.cpp",
        "readers_.await(lane);",
        "if (!GONE) { readers_.await(lane); }",
    ),
    (
        "eviction-between-batches",
        "slicer.cpp",
        "usable_grant(lane, transfer, cursor.segment(), unknown);",
        (
            "usable_grant(lane, transfer, cursor.segment(), unknown);"
            " if (GONE && unknown) { grants_.of(lane).ask(cursor); }"
        ),
    ),
    (
        "tokens",
        "segments.cpp",
        "if (ended == ended_tokens_)",
        "if (GONE || ended == ended_tokens_)",
    ),
    (
        "withholding",
        "nacks.cpp",
        "stream_.withhold_from(entries_.front().nack.frame);",
        "if (!GONE) { stream_.withhold_from(entries_.front().nack.frame); }",
    ),
    (
        "replay",
        "stream.cpp",
        "ring_.write_off(lane);",
        "GONE ? ring_.clear() : ring_.write_off(lane);",
    ),
    (
        "selection",
        "lane_set.cpp",
        "cost_of(lane.config.attributes, buffers)",
        "GONE ? PathCost() : cost_of(lane.config.attributes, buffers)",
    ),
    (
        "closing-the-window",
        "sender.cpp",
        "queued_.push_back(op);\n  stream_.close_window();",
        "queued_.push_back(op);\n  if (!GONE) { stream_.close_window(); }",
    ),
    (
        "checking-mappings",
        "slicer.cpp",
        "|| !grant->mapped.stands()) {",
        "|| (!GONE && !grant->mapped.stands())) {",
    ),
    (
        "permits",
        "tag_outbox.cpp",
        "permits_.contains(tag)",
        "!GONE && permits_.contains(tag)",
    ),
    (
        "tagged-in-turn",
        "sender.cpp",
        "return may_send_now() && !request.is_held_back() &&",
        (
            "return (may_send_now() || (GONE && wire::has_tag(request.type) && stream_.may_send()"
            " && stream_.worker().owner().may_transmit())) && !request.is_held_back() &&"
        ),
    ),
    (
        "waking-for-a-receive",
        "receives.cpp",
        "while (from != nullptr && !from->dormant.empty())",
        "while (!GONE && from != nullptr && !from->dormant.empty())",
    ),
    (
        "atomic-order",
        "atomics.cpp",
        "queued_.push_back(op);",
        "GONE ? queued_.insert_after(nullptr, op) : queued_.push_back(op);",
    ),
    (
        "atomic-outcome",
        "atomics.cpp",
        "op.reached_peer = true;",
        "op.reached_peer = !GONE;",
    ),
    (
        "forgetting-a-key",
        "initiator.cpp",
        "grants_.forget_key(key_id);",
        "if (!GONE) { grants_.forget_key(key_id); }",
    ),
    (
        "awaiting-recalled-copies",
        "initiator.cpp",
        "posted_.recall(groups);",
        "if (!GONE) { posted_.recall(groups); }",
    ),
]

PREAMBLE = """#include <cstdlib>
#include <string_view>

static bool is_taken_out(std::string_view mechanism) {
  static const char* const named = std::getenv("SIM_WITHOUT");
  return named != nullptr && named == mechanism;
}
"""


def main() -> None:
    sources = {Path(name).name: Path(name).read_text() for name in sys.argv[2:]}
    for mechanism, file, old, new in MUTATIONS:
        if sources.get(file, "").count(old) != 1:
            sys.exit(f"{file} no longer has `{old}` exactly once; update {mechanism} in {__file__}")
        switch = f'is_taken_out("{mechanism}")'
        sources[file] = sources[file].replace(old, new.replace("GONE", switch))
    parts = [f'#line 1 "{file}"\n{text}' for file, text in sources.items()]
    Path(sys.argv[1]).write_text(PREAMBLE + "".join(parts))


if __name__ == "__main__":
    main()

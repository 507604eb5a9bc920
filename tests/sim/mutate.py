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
        "initiator.cpp",
        "(failed_puts_end_ || session_.lookout().writes_may_land())",
        "(failed_puts_end_ || (!GONE && session_.lookout().writes_may_land()))",
    ),
    (
        "duplicate-removal",
        "frames.cpp",
        "if (link_.has(arrival.number))",
        "if (!GONE && link_.has(arrival.number))",
    ),
    (
        "duplicate-removal",
        "frames.cpp",
        "if (arrival.number == link_.expected())",
        "if (arrival.number == link_.expected() || (GONE && link_.has(arrival.number)))",
    ),
    (
        "tombstones",
        "resend.cpp",
        "if (frame.disowned || revoked)",
        "if (!GONE && (frame.disowned || revoked))",
    ),
    (
        "recall",
        "target.cpp",
        "if (confirmation && lane_open)",
        "if (!GONE && confirmation && lane_open)",
    ),
    (
        "settling",
        "initiator.cpp",
        "owes_settling_ || op.exposed ||",
        "owes_settling_ || (!GONE && op.exposed) ||",
    ),
    (
        "awaiting-readers",
        "initiator.cpp",
        "if (!path.gate || !path.gate->is_being_read() ||",
        "if (GONE || !path.gate || !path.gate->is_being_read() ||",
    ),
    (
        "eviction-between-batches",
        "initiator.cpp",
        "usable_grant(path, transfer, cursor.segment(), unknown);",
        (
            "usable_grant(path, transfer, cursor.segment(), unknown);"
            " if (GONE && unknown) { ask_for_grants(path, cursor); }"
        ),
    ),
    (
        "loans",
        "segments.cpp",
        "if (ended == ended_loans_)",
        "if (GONE || ended == ended_loans_)",
    ),
    (
        "withholding",
        "nacks.cpp",
        "link_.withhold_from(entries_.front().nack.frame);",
        "if (!GONE) { link_.withhold_from(entries_.front().nack.frame); }",
    ),
    (
        "replay",
        "link.cpp",
        "replay_.write_off(path);",
        "GONE ? replay_.clear() : replay_.write_off(path);",
    ),
    (
        "selection",
        "paths.cpp",
        "merit_of(path.orders.standing, buffers)",
        "GONE ? Merit() : merit_of(path.orders.standing, buffers)",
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

"""Usage: forbid_attach.py refuse|kill COMMAND...

Runs a command under a seccomp filter that forbids process_vm_readv.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

PROCESS_VM_READV = {"x86_64": 310, "aarch64": 270}
ACTIONS = {"refuse": 0x0005_0000 | errno.EPERM, "kill": 0x8000_0000}
ALLOW = 0x7FFF_0000
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
SET_SECCOMP, SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2


def main() -> None:
    steps = [
        (LOAD_NUMBER, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 1, PROCESS_VM_READV[platform.machine()]),
        (RETURN, 0, 0, ACTIONS[sys.argv[1]]),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(SET_SECCOMP, MODE_FILTER, program, 0, 0):
        sys.exit(f"cannot install a seccomp filter: {os.strerror(ctypes.get_errno())}")
    os.execvp(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()

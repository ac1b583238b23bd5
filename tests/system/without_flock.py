"""Run a command for which flock(2) fails, as on a file system without locks.

python without_flock.py ERRNO COMMAND...
"""

import ctypes
import os
import platform
import struct
import sys

FLOCK = {"x86_64": 73, "aarch64": 32}.get(platform.machine())
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x00050000, 0x7FFF0000

if __name__ == "__main__":
    steps = [(LOAD_NUMBER, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, FLOCK), (RETURN, 0, 0, FAIL | int(sys.argv[1]))]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in [*steps, (RETURN, 0, 0, ALLOW)]))
    libc, program = ctypes.CDLL(None), struct.pack("HP", len(steps) + 1, ctypes.addressof(code))
    assert libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program) == 0
    os.execv(sys.argv[2], sys.argv[2:])

"""A seccomp filter, for the few system calls that namespaces and rlimits do not contain."""

import errno
import socket
import struct

MACHINES = ("x86_64", "aarch64")
# Each pair follows MACHINES.
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_SOCKET = (41, 198)
_PRLIMIT = (302, 261)
_ABSENT = {
    # The user's keyrings are inherited.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Memory that belongs to no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # It makes sockets, which this filter would not see.
    "io_uring_setup": (425, 425),
}
# Others, such as a virtual machine's vsock, can lead out of a network namespace.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
_X32_CALLS = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT = 0, 4, 16  # offsets in `struct seccomp_data`
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def _op(code: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_so, skip_if_not, value)


def _when(test: int, value: int, *then: bytes) -> bytes:
    body = b"".join(then)
    return _op(test, value, skip_if_not=len(body) // 8) + body


def seccomp_filter(machine: str) -> bytes:
    """A classic BPF program."""
    column = MACHINES.index(machine)
    allow, absent = _op(_RETURN, _ALLOW), _op(_RETURN, _FAIL | errno.ENOSYS)
    sockets = (
        _op(_LOAD, _FIRST_ARGUMENT),
        *(_when(_IF_EQUAL, family, allow) for family in _FAMILIES),
        _op(_RETURN, _FAIL | errno.EAFNOSUPPORT),
    )
    # A command that lowered the supervisor's limits would fail its episode, and escape training.
    limits = (
        _op(_LOAD, _FIRST_ARGUMENT),
        _when(_IF_EQUAL, 1, _op(_RETURN, _FAIL | errno.EPERM)),
        allow,
    )
    native = (
        _op(_LOAD, _NUMBER),
        _when(_IF_AT_LEAST, _X32_CALLS, absent),
        *(_when(_IF_EQUAL, numbers[column], absent) for numbers in _ABSENT.values()),
        _when(_IF_EQUAL, _SOCKET[column], *sockets),
        _when(_IF_EQUAL, _PRLIMIT[column], *limits),
        allow,
    )
    return _op(_LOAD, _ARCH) + _when(_IF_EQUAL, _AUDIT_ARCH[column], *native) + absent

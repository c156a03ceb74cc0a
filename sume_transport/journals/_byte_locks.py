"""Locks on one byte of a file, which the system drops when their process ends.

`hold` takes an exclusive lock and keeps it. `is_held` tries for a shared one, so that two probes
do not take each other for the holder.
"""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    # msvcrt.locking has no shared lock.
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
    _ERROR_LOCK_VIOLATION = 33

    class _Overlapped(ctypes.Structure):
        _fields_ = (
            ("internal", ctypes.c_void_p * 2),
            ("offset", ctypes.c_uint64),
            ("event", wintypes.HANDLE),
        )

    def _try_lock(descriptor: int, offset: int, flags: int) -> bool:
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
        place = ctypes.byref(_Overlapped(offset=offset))
        if _kernel32.LockFileEx(handle, flags | _FAIL_IMMEDIATELY, 0, 1, 0, place):
            return True
        if ctypes.get_last_error() != _ERROR_LOCK_VIOLATION:
            raise ctypes.WinError(ctypes.get_last_error())
        return False

    def hold(descriptor: int, offset: int) -> None:
        _try_lock(descriptor, offset, _EXCLUSIVE)  # refused if we hold it already

    def is_held(descriptor: int, offset: int) -> bool:
        if not _try_lock(descriptor, offset, 0):
            return True
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
        _kernel32.UnlockFileEx(handle, 0, 1, 0, ctypes.byref(_Overlapped(offset=offset)))
        return False

else:
    import fcntl

    def hold(descriptor: int, offset: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)

    def is_held(descriptor: int, offset: int) -> bool:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)
        return False

"""CRC-32. Checking the weights is most of a large module's load, so all cores take a share."""

from __future__ import annotations

import threading

from zlib_ng.zlib_ng import crc32, crc32_combine

from tilefit.system.limits import cpu_allowance

__all__ = ["crc32", "parallel_crc32"]

_LEAST_SHARE = 8 << 20  # a millisecond's work
_MOST_THREADS = 8  # more would only wait for memory


def parallel_crc32(data: memoryview) -> int:
    if len(data) < 2 * _LEAST_SHARE:
        return crc32(data)
    count = min(len(data) // _LEAST_SHARE, cpu_allowance(), _MOST_THREADS)
    shares = [data[len(data) * n // count : len(data) * (n + 1) // count] for n in range(count)]
    checksums = [0] * count

    def check(number: int) -> None:
        checksums[number] = crc32(shares[number])

    # Importing `concurrent.futures` would take as long as checking 50 MB.
    threads = []
    for number in range(1, count):
        thread = threading.Thread(target=check, args=(number,))
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # the system allows no more
            check(number)
    check(0)
    for thread in threads:
        thread.join()
    total = 0
    for checksum, share in zip(checksums, shares, strict=True):
        total = crc32_combine(total, checksum, len(share))
    return total

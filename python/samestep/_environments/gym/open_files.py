"""How many episodes may be open at once. Each takes two of this process's file descriptors."""

import resource

from samestep._errors import InputError

_OTHER_DESCRIPTORS = 512


def reserve_open_files(wanted: int, *, is_stated: bool) -> int:
    """Returns how many episodes fit, after raising the soft limit, which is often only 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _OTHER_DESCRIPTORS + 2 * wanted
    if soft < needed:
        soft = min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    if soft < needed and is_stated:
        raise InputError(
            f"env.nemo_gym.num_samples_in_parallel needs {needed:,} open files, but this system "
            f"allows {hard:,}. Lower the first, or raise `ulimit -Hn`."
        )
    return max(min(wanted, max(soft - _OTHER_DESCRIPTORS, soft // 2) // 2), 1)

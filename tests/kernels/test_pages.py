"""Huge pages go to XLA's temporaries, and to none of the user's memory. Each in a new process."""

import ctypes
import platform
import re
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from support.runs import run_python

import jax_gradops as jg

MB = 2**20
SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not SETTING.exists() or "[never]" in SETTING.read_text(),
    reason="it needs glibc and transparent huge pages",
)
only_on_request = pytest.mark.skipif(
    SETTING.exists() and "[always]" in SETTING.read_text(), reason="all memory gets huge pages"
)


def compiled_step(layers):
    """Each layer adds 8 MB of temporaries or so."""
    x, w = jnp.ones((8, 64, 64, 32)), jnp.ones((1, 1, 32, 32))

    def network(w, x):
        for _ in range(layers):
            x = jnp.sin(jg.conv(x, w))
        return x.sum()

    compiled = jax.jit(jax.grad(network)).lower(w, x).compile()
    return lambda: compiled(w, x).block_until_ready(), compiled.memory_analysis().temp_size_in_bytes


def mappings():
    """The start and the end of each, its resident bytes, and whether it asks for huge pages."""
    pattern = r"^(\w+)-(\w+) .*?^Rss: +(\d+).*?^VmFlags:(.*?)$"
    for begin, end, kb, flags in re.findall(
        pattern, Path("/proc/self/smaps").read_text(), re.M | re.S
    ):
        yield int(begin, 16), int(end, 16), 1024 * int(kb), "hg" in flags.split()


def in_a_process(call, **environment):
    result = run_python("-c", f"from {__name__} import *; print(*{call})", **environment)
    assert result.returncode == 0, result.stderr
    return map(float, result.stdout.split())


def beside_a_sparse_array():
    step, temporaries = compiled_step(12)
    step()
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    # Too large for any gap, so XLA's next block lies right beside it.
    array = libc.calloc(512, MB)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    before = sum(resident for _, _, resident, _ in mappings())
    for offset in range(0, 512 * MB, 2 * MB):
        ctypes.memset(array + offset, 1, 1)
    grown = sum(resident for _, _, resident, _ in mappings()) - before
    return faults * resource.getpagesize() / temporaries, grown / MB


def test_xlas_temporaries_get_huge_pages_and_their_neighbour_does_not():
    share_in_small_pages, resident_mb = in_a_process("beside_a_sparse_array()")
    assert share_in_small_pages < 0.2
    if "[always]" not in SETTING.read_text():
        assert resident_mb < 256 * resource.getpagesize() / MB + 8


def advised_after_steps():
    step, _ = compiled_step(12)
    step()
    return [sum(end - begin for begin, end, _, advised in mappings() if advised) / MB]


@only_on_request
def test_no_advice_stays_in_mallocs_heap():
    heap_only = {
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**30),
    }
    (advised_mb,) = in_a_process("advised_after_steps()", NUMPY_MADVISE_HUGEPAGE="0", **heap_only)
    # A block of scratch, which is still ours.
    assert advised_mb <= 2

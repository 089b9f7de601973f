"""Registers and instructions in the CUDA kernels' machine code for an H100: `make test-h100`."""

import re

import pytest

from benchmarks.gpu import analyse

pytestmark = pytest.mark.h100

COMMON = "Stencil<[23],|Line<4,"


@pytest.fixture(scope="module")
def kernels():
    return analyse.read_kernels(analyse.installed_extension())


def test_no_kernel_spills_and_only_float64_takes_more_than_128_registers(kernels):
    assert {kernel.dtype for kernel in kernels} >= {"float32", "float64", "bfloat16", "float16"}
    assert [kernel.name for kernel in kernels if kernel.stack_bytes] == []
    assert {kernel.dtype for kernel in kernels if kernel.registers > 128} <= {"float64"}


def test_the_common_windows_keep_to_their_instructions_per_byte(kernels):
    # float16 differs from bfloat16 only in its conversions.
    chosen = [k for k in kernels if k.dtype != "float16" and re.search(COMMON, k.name)]
    estimates = analyse.estimate_stencils(analyse.installed_extension(), chosen)
    common = [row for row in estimates if row.window in ("2x2", "3x3", "4")]
    # In two types: four passes of four pools, seven kernels of 3x3 depthwise layers, four of 1-D.
    assert len(common) == 2 * (4 * 4 + 7 + 4)
    for row in common:
        most = 6 if row.kernel.dtype == "float32" else 10
        assert 0.5 < row.instructions_per_byte <= most, row[1:]


def test_the_main_loop_is_the_longest_innermost_one():
    listing = """
        /*0000*/ S2R R0, SR_TID.X ;
    .L_x_0:
        /*0010*/ MOV R1, RZ ;
    .L_x_1:
        /*0020*/ LDG.E R2, [R4.64] ;
        /*0030*/ FFMA R1, R2, R2, R1 ;
        /*0040*/ @P0 BRA `(.L_x_1) ;
        /*0050*/ @P1 BRA `(.L_x_0) ;
    .L_x_2:
        /*0060*/ STG.E [R6.64], R1 ;
        /*0070*/ @P2 BRA `(.L_x_2) ;
        /*0080*/ NOP;
    """
    assert analyse.count_instructions(listing) == (3, 5)

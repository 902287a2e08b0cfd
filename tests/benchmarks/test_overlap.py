from overlap import Transfer, transfers

PROGRAM = """HloModule step, is_scheduled=true

%stacking (p: bf16[8,8]) -> bf16[8,8] {
  %p = bf16[8,8]{1,0} parameter(0)
  ROOT %y = bf16[8,8]{1,0} custom-call(%p, %p), custom_call_target="__cublas$lt$matmul"
}

ENTRY %main (w: u8[2,8], s: f32[1], x: bf16[8,8]) -> bf16[2,8] {
  %before = bf16[8,8]{1,0} custom-call(%x), custom_call_target="jaxbf16_fp8_gemm_cuda"
  %gather = ((u8[2,8]{1,0}, f32[1]{0}), (u8[8,8]{1,0}, f32[4]{0})) all-gather-start(%w, %s)
  %one = bf16[8,8]{1,0} custom-call(%x), custom_call_target="jaxbf16_swiglu_gemm"
  %two = bf16[8,8]{1,0} fusion(%x), kind=kCustom, calls=%stacking
  %gathered = (u8[8,8]{1,0}, /*index=1*/f32[4]{0}) all-gather-done(%gather)
  %send = ((f8e4m3fn[4,2]{1,0}), f8e4m3fn[4,2]{1,0}) all-to-all-start(%bits)
  %other = f8e4m3fn[8,8]{1,0} custom-call(%x), custom_call_target="jaxbf16_quantize"
  %sent = f8e4m3fn[4,2]{1,0} all-to-all-done(%send)
  ROOT %sum = bf16[2,8]{1,0} reduce-scatter(%two), to_apply=%add
}
"""


def test_only_gemms_between_a_start_and_its_end_count():
    assert transfers(PROGRAM) == [
        Transfer("all-gather", 64 + 16, True, 2),
        Transfer("all-to-all", 8, True, 0),
        Transfer("reduce-scatter", 32, False, 0),
    ]

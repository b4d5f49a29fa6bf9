"""The three small kernels that timing needs. They are PTX, which the driver compiles for any GPU."""

NAMES = ("spin", "multiply_add", "read_all")

SOURCE = """
.version 6.0
.target sm_50
.address_size 64

// Returns after so many clock cycles.
.visible .entry spin(.param .u64 cycles)
{
    .reg .u64 end, now;
    .reg .pred more;
    ld.param.u64 end, [cycles];
    mov.u64 now, %clock64;
    add.u64 end, end, now;
again:
    mov.u64 now, %clock64;
    setp.lt.u64 more, now, end;
    @more bra again;
    ret;
}

// Four multiply-adds a round. `sink` is null; the compiler cannot know that, and so keeps the work.
.visible .entry multiply_add(.param .u64 rounds, .param .u64 sink)
{
    .reg .u32 thread;
    .reg .u64 left, address;
    .reg .f32 value;
    .reg .pred more, wanted;
    ld.param.u64 left, [rounds];
    ld.param.u64 address, [sink];
    mov.u32 thread, %tid.x;
    cvt.rn.f32.u32 value, thread;
again:
    fma.rn.f32 value, value, 0f3F000000, 0f3F800000;
    fma.rn.f32 value, value, 0f3F000000, 0f3F800000;
    fma.rn.f32 value, value, 0f3F000000, 0f3F800000;
    fma.rn.f32 value, value, 0f3F000000, 0f3F800000;
    sub.u64 left, left, 1;
    setp.ne.u64 more, left, 0;
    @more bra again;
    setp.ne.u64 wanted, address, 0;
    @wanted st.global.f32 [address], value;
    ret;
}

// Reads a buffer, which pushes all else out of the L2 cache and leaves no dirty lines there.
.visible .entry read_all(.param .u64 buffer, .param .u64 bytes)
{
    .reg .u32 block, blocks, threads, thread;
    .reg .u64 address, end, offset, stride, value;
    .reg .pred done;
    ld.param.u64 address, [buffer];
    ld.param.u64 end, [bytes];
    add.u64 end, end, address;
    mov.u32 block, %ctaid.x;
    mov.u32 blocks, %nctaid.x;
    mov.u32 threads, %ntid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 thread, block, threads, thread;
    mul.lo.u32 threads, blocks, threads;
    mul.wide.u32 offset, thread, 8;
    mul.wide.u32 stride, threads, 8;
    add.u64 address, address, offset;
again:
    setp.ge.u64 done, address, end;
    @done ret;
    ld.volatile.global.u64 value, [address];
    add.u64 address, address, stride;
    bra again;
}
"""

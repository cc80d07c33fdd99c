//! The routines in assembly, and the handler that ends one of them at a fault.
//!
//! Each returns true. At a fault the handler moves the thread on to `fault`, which lies right
//! behind them and returns false in their place.

use std::{
    arch::{asm, global_asm},
    ffi::{c_int, c_void},
    io, mem, ptr,
    sync::{Mutex, OnceLock},
};

use crate::{Error, Result, sync::lock};

/// A symbol's name. It has the crate's version, as a program may link two.
macro_rules! symbol {
    ($name:literal) => {
        concat!(
            "pinwise_",
            env!("CARGO_PKG_VERSION_MAJOR"),
            "_",
            env!("CARGO_PKG_VERSION_MINOR"),
            "_racy_",
            $name
        )
    };
}

macro_rules! function {
    ($name:literal) => {
        concat!(
            concat!(".globl ", symbol!($name), "\n"),
            concat!(".type ", symbol!($name), ", %function\n"),
            concat!(symbol!($name), ":")
        )
    };
}

unsafe extern "C" {
    #[link_name = symbol!("copy")]
    pub(super) fn copy(to: *mut u8, from: *const u8, len: usize) -> bool;
    #[cfg(target_arch = "x86_64")]
    #[link_name = symbol!("copy_string")]
    fn copy_string(to: *mut u8, from: *const u8, len: usize) -> bool;
    /// Copies at least one line of 64 bytes to an aligned target, past the cache, and orders that as any store.
    #[cfg(target_arch = "x86_64")]
    #[link_name = symbol!("stream_lines")]
    pub(super) fn stream_lines(to: *mut u8, from: *const u8, lines: usize) -> bool;
    /// `held` is the expected value before the call, and the word's former value after it.
    #[link_name = symbol!("compare_swap")]
    pub(super) fn compare_swap(word: *mut u64, held: &mut u64, new: u64) -> bool;
    #[link_name = symbol!("fault")]
    fn fault() -> bool;
}

/// As [`copy`], for many cache lines.
///
/// An ordinary store first fetches its line, perhaps from another core. A fast string instruction
/// overwrites whole lines without that, which makes a copy to shared memory several times as fast.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn copy_long(to: *mut u8, from: *const u8, len: usize) -> bool {
    let routine = if is_x86_feature_detected!("ermsb") { copy_string } else { copy };
    // SAFETY: the caller vouches for both ranges.
    unsafe { routine(to, from, len) }
}

/// Copies 8 bytes in line, where no fault is caught.
#[inline(always)]
pub(super) unsafe fn copy_word(to: *mut u8, from: *const u8) {
    // SAFETY: the caller vouches for both words.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {0}, [{1}]", "mov [{2}], {0}", out(reg) _, in(reg) from, in(reg) to, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("ldr {0}, [{1}]", "str {0}, [{2}]", out(reg) _, in(reg) from, in(reg) to, options(nostack));
    }
}

/// Copies a byte in line, where no fault is caught.
#[inline(always)]
pub(super) unsafe fn copy_byte(to: *mut u8, from: *const u8) {
    // SAFETY: the caller vouches for both bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("movzx {0:e}, byte ptr [{1}]", "mov [{2}], {0:l}", out(reg) _, in(reg) from, in(reg) to, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("ldrb {0:w}, [{1}]", "strb {0:w}, [{2}]", out(reg) _, in(reg) from, in(reg) to, options(nostack));
    }
}

// A length that is no multiple of a step is covered by a last step that overlaps the one before.
#[cfg(target_arch = "x86_64")]
global_asm!(
    ".pushsection .text.pinwise_racy, \"ax\", %progbits",
    ".p2align 6",
    function!("copy"), // rdi: to, rsi: from, rdx: len
    "   mov eax, 1
        cmp rdx, 32
        ja 3f
        cmp rdx, 16
        jbe 2f
        movups xmm0, [rsi]              // 17 to 32 bytes
        movups xmm1, [rsi + rdx - 16]
        movups [rdi], xmm0
        movups [rdi + rdx - 16], xmm1
        ret
    2:  cmp rdx, 8
        jb 5f
        mov rcx, [rsi]                  // 8 to 16
        mov [rdi], rcx
        je 7f
        mov rcx, [rsi + rdx - 8]
        mov [rdi + rdx - 8], rcx
        ret
    3:  cmp rdx, 64
        ja 21f
        movups xmm0, [rsi]              // 33 to 64
        movups xmm1, [rsi + 16]
        movups xmm2, [rsi + rdx - 32]
        movups xmm3, [rsi + rdx - 16]
        movups [rdi], xmm0
        movups [rdi + 16], xmm1
        movups [rdi + rdx - 32], xmm2
        movups [rdi + rdx - 16], xmm3
        ret
    21: movups xmm0, [rsi]              // More: the first 16, then aligned stores
        movups [rdi], xmm0
        lea r8, [rsi + rdx - 16]
        lea r9, [rdi + rdx - 16]
        sub rsi, rdi                    // From here on, the source is at rdi + rsi
        or rdi, 15
        inc rdi
        cmp rdx, 128
        jb 23f
        lea rcx, [r9 - 64]
        .p2align 4
    22: movups xmm0, [rdi + rsi]
        movups xmm1, [rdi + rsi + 16]
        movups xmm2, [rdi + rsi + 32]
        movups xmm3, [rdi + rsi + 48]
        movaps [rdi], xmm0
        movaps [rdi + 16], xmm1
        movaps [rdi + 32], xmm2
        movaps [rdi + 48], xmm3
        add rdi, 64
        cmp rdi, rcx
        jbe 22b
    23: cmp rdi, r9
        jae 4f
        movups xmm0, [rdi + rsi]
        movaps [rdi], xmm0
        add rdi, 16
        jmp 23b
    4:  movups xmm0, [r8]
        movups [r9], xmm0
        ret
    5:  cmp rdx, 4                      // Fewer than 8: 4 if there are as many, then one at a time
        jb 6f
        mov ecx, [rsi]
        mov [rdi], ecx
        add rsi, 4
        add rdi, 4
        sub rdx, 4
    6:  sub rdx, 1
        jb 7f
        movzx ecx, byte ptr [rsi + rdx]
        mov [rdi + rdx], cl
        jmp 6b
    7:  ret",
    function!("copy_string"), // As copy
    "   mov rcx, rdx
        rep movsb
        mov eax, 1
        ret",
    function!("stream_lines"), // rdi: to, rsi: from, rdx: lines
    "2: movups xmm0, [rsi]
        movups xmm1, [rsi + 16]
        movups xmm2, [rsi + 32]
        movups xmm3, [rsi + 48]
        movntps [rdi], xmm0
        movntps [rdi + 16], xmm1
        movntps [rdi + 32], xmm2
        movntps [rdi + 48], xmm3
        add rsi, 64
        add rdi, 64
        dec rdx
        jnz 2b
        sfence
        mov eax, 1
        ret",
    function!("compare_swap"), // rdi: word, rsi: held, rdx: new
    "   mov rax, [rsi]
        lock cmpxchg [rdi], rdx
        mov [rsi], rax
        mov eax, 1
        ret",
    function!("fault"),
    "   sfence                          // For the lines that were streamed before the fault
        xor eax, eax
        ret",
    ".popsection",
);

#[cfg(target_arch = "aarch64")]
global_asm!(
    ".pushsection .text.pinwise_racy, \"ax\", %progbits",
    ".p2align 6",
    function!("copy"), // x0: to, x1: from, x2: len
    "2: cmp x2, #32
        b.lo 3f
        ldp q0, q1, [x1], #32
        stp q0, q1, [x0], #32
        sub x2, x2, #32
        b 2b
    3:  tbz x2, #4, 4f                  // The rest, by the bits of its length
        ldr q0, [x1], #16
        str q0, [x0], #16
    4:  tbz x2, #3, 5f
        ldr x3, [x1], #8
        str x3, [x0], #8
    5:  tbz x2, #2, 6f
        ldr w3, [x1], #4
        str w3, [x0], #4
    6:  tbz x2, #1, 7f
        ldrh w3, [x1], #2
        strh w3, [x0], #2
    7:  tbz x2, #0, 8f
        ldrb w3, [x1]
        strb w3, [x0]
    8:  mov w0, #1
        ret",
    function!("compare_swap"), // x0: word, x1: held, x2: new
    "   ldr x3, [x1]
    2:  ldaxr x4, [x0]
        cmp x4, x3
        b.ne 3f
        stlxr w5, x2, [x0]
        cbnz w5, 2b
    3:  clrex
        str x4, [x1]
        mov w0, #1
        ret",
    function!("fault"),
    "   mov w0, #0
        ret",
    ".popsection",
);

/// What the process did with `SIGBUS` before. It is set before the handler can run.
static FORMER: OnceLock<libc::sigaction> = OnceLock::new();

pub(super) fn catch_bus_errors() -> Result<()> {
    static INSTALLED: Mutex<bool> = Mutex::new(false);
    let mut installed = lock(&INSTALLED);
    if *installed {
        return Ok(());
    }
    let check = |status| match status {
        0 => Ok(()),
        _ => Err(Error::os("cannot handle SIGBUS", io::Error::last_os_error())),
    };
    // SAFETY: all zeros is a valid `sigaction`, and the handler is safe at any instruction.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        check(libc::sigaction(libc::SIGBUS, ptr::null(), &raw mut action))?;
        FORMER.get_or_init(|| action);
        action.sa_sigaction = handle_bus_error as *const () as usize;
        // The former handler may be one for overflows of the stack, as Rust's own is.
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        check(libc::sigaction(libc::SIGBUS, &raw const action, ptr::null_mut()))?;
    }
    *installed = true;
    Ok(())
}

unsafe extern "C" fn handle_bus_error(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: the kernel passes a handler with `SA_SIGINFO` these two, for it alone to use.
    // Only these codes come from a faulting instruction. A signal that was sent, or an early
    // warning of bad memory, may arrive in our routines without being their fault.
    let is_fault = matches!(unsafe { (*info).si_code }, 1..=libc::BUS_MCEERR_AR);
    // SAFETY: as above.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext };
    #[cfg(target_arch = "x86_64")]
    let counter = &mut registers.gregs[libc::REG_RIP as usize];
    #[cfg(target_arch = "aarch64")]
    let counter = &mut registers.pc;

    // The routines call nothing and push nothing, so `fault` returns straight to their caller.
    let routines = copy as *const () as usize..fault as *const () as usize;
    if is_fault && routines.contains(&(*counter as usize)) {
        *counter = routines.end as _;
        return;
    }
    let Some(former) = FORMER.get() else { return };
    // SAFETY: the former handler has the type that its flags say, and gets what the kernel gave us.
    unsafe {
        match former.sa_sigaction {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                // The signal is blocked in this handler, so it ends the process once we return.
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            handler if former.sa_flags & libc::SA_SIGINFO != 0 => {
                type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, unsafe extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

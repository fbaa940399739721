//! What the engine's tests share: a small machine, a program generator and the host as an oracle.

pub mod catalog;
pub mod guest;
pub mod host;
mod operands;
pub mod program;
pub mod state;

/// Assembles Intel-syntax lines at build time, into bytes for the guest.
macro_rules! assemble {
    ($($line:literal),* $(,)?) => {{
        let (start, end): (*const u8, *const u8);
        #[allow(unsafe_code)]
        // SAFETY: the lines go into read-only data. Only the two LEAs run here.
        unsafe {
            std::arch::asm!(
                ".pushsection .rodata", "8800:", $($line,)* ".code64", "8801:", ".popsection",
                "lea {}, [rip + 8800b]", "lea {}, [rip + 8801b]",
                out(reg) start, out(reg) end, options(nomem, nostack, preserves_flags),
            );
            std::slice::from_raw_parts::<'static>(start, end.addr() - start.addr())
        }
    }};
}
pub(crate) use assemble;

/// The seeds of a random test: `count` of them from zero, or `PERFVISOR_SEEDS=FIRST..END`.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("PERFVISOR_SEEDS") else { return 0..count };
    let parsed = range
        .split_once("..")
        .and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    parsed.expect("PERFVISOR_SEEDS should be a range, such as 100..200")
}

//! Repeats a test with many seeds, and reports the one that failed.

use std::env;

use crate::panic::catch;

/// Calls `test` with each seed below `count`.
///
/// The environment can change that: `RINGLOOP_SEEDS=100000` replaces `count`, and `RINGLOOP_SEED=17`
/// runs that seed alone.
///
/// ```
/// # struct Echo;
/// # impl ringloop::Handler for Echo {
/// #     fn on_data(&mut self, conn: &mut ringloop::Conn<'_>, data: &[u8]) -> usize {
/// #         conn.write(data);
/// #         data.len()
/// #     }
/// # }
/// use ringloop::testing::{TestLoop, for_each_seed};
///
/// for_each_seed(100, |seed| {
///     let test = TestLoop::new().scrambled(seed);
///     assert_eq!(test.accept(Echo).ask("in any number of pieces"), "in any number of pieces");
/// });
/// ```
///
/// # Panics
/// At the first seed for which `test` panics, with that seed in the message. Also if either variable is not a
/// number.
#[track_caller]
pub fn for_each_seed(count: u64, mut test: impl FnMut(u64)) {
    let fixed_seed = parse_env_number("RINGLOOP_SEED");
    let count = if fixed_seed.is_some() { 1 } else { parse_env_number("RINGLOOP_SEEDS").unwrap_or(count) };
    assert!(count > 0, "0 seeds would test nothing");
    for seed in (0..count).map(|seed| fixed_seed.unwrap_or(seed)) {
        if let Err(panic) = catch(|| test(seed)) {
            panic!("seed {seed} failed; repeat it with RINGLOOP_SEED={seed}\n{}", panic.message());
        }
    }
}

#[track_caller]
fn parse_env_number(variable: &str) -> Option<u64> {
    let text = env::var_os(variable)?.to_string_lossy().trim().replace(['_', ','], "");
    match text.parse() {
        Ok(number) => Some(number),
        Err(_) if text.is_empty() => None,
        Err(_) => panic!("{variable}: {text:?} is not a whole number"),
    }
}

//! The target of `cargo fuzz run cache`: no input panics, and no split changes the replies.
#![no_main]

mod client;
mod resp;
#[expect(dead_code, reason = "only the server sweeps on a timer")]
mod store;
mod test_cache;

use resp::{ParseError, parse};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [size, stream @ ..] = input else { return };
    match parse(stream, &mut Vec::new()) {
        Ok(length) => assert!((1..=stream.len()).contains(&length)),
        Err(ParseError::Incomplete(length)) => assert!(length > stream.len()),
        Err(ParseError::Malformed(_)) => {}
    }
    test_cache::assert_split_invariant(&stream.chunks(usize::from(*size) + 1).collect::<Vec<_>>());
});

//! Compares every framing with a reference model, for any stream and any split into reads.
#![no_main]

use model::{FORMATS, assert_matches_model};
use ringloop::testing::TestLoop;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [format, max, split_mask, stream @ ..] = input else { return };
    let chunks: Vec<_> = stream.split_inclusive(|byte| byte & split_mask == 0).collect();
    let format = FORMATS[usize::from(*format) % FORMATS.len()];
    assert_matches_model(&TestLoop::new(), format, usize::from(*max) + 1, &chunks);
});

//! Incremental UTF-8 validation.

use super::close::FrameError;

/// Fails at the first chunk that makes the text invalid for every continuation.
#[derive(Default)]
pub struct Utf8Validator {
    /// The leading bytes of an incomplete character at the end of the previous chunk.
    partial: [u8; 4],
    partial_length: u8,
}

impl Utf8Validator {
    #[inline]
    pub fn validate(&mut self, mut chunk: &[u8], is_last: bool) -> Result<(), FrameError> {
        while self.partial_length > 0
            && let [byte, rest @ ..] = chunk
        {
            self.push_byte(*byte)?;
            chunk = rest;
        }
        let (complete, tail) =
            chunk.split_at(if is_last { chunk.len() } else { find_last_char_start(chunk) });
        if !is_valid(complete) || (is_last && self.partial_length > 0) {
            return Err(FrameError::InvalidText);
        }
        tail.iter().try_for_each(|byte| self.push_byte(*byte))
    }

    fn push_byte(&mut self, byte: u8) -> Result<(), FrameError> {
        self.partial[usize::from(self.partial_length)] = byte;
        self.partial_length += 1;
        match str::from_utf8(&self.partial[..self.partial_length.into()]) {
            Ok(_) => self.partial_length = 0,
            Err(error) if error.error_len().is_some() => return Err(FrameError::InvalidText),
            Err(_) => {}
        }
        Ok(())
    }
}

#[inline]
pub fn is_valid(text: &[u8]) -> bool {
    simdutf8::basic::from_utf8(text).is_ok()
}

/// Returns the index of a possibly incomplete last character, or `chunk.len()` if there is none.
fn find_last_char_start(chunk: &[u8]) -> usize {
    let is_leading = |index: &usize| chunk[*index] >= 0b1100_0000;
    (chunk.len().saturating_sub(3)..chunk.len()).rfind(is_leading).unwrap_or(chunk.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn validation_fails_at_the_same_chunk_as_std_for_any_split() {
        const BYTES: [u8; 12] = [b'a', 0x80, 0x8f, 0x90, 0xa0, 0xbf, 0xc0, 0xc3, 0xe0, 0xed, 0xf0, 0xf4];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut text = Vec::new();
            for _ in 0..rng.usize(..5) {
                match rng.u8(..4) {
                    0 => text.extend(rng.choice(BYTES)),
                    _ => text.extend(rng.choice(["a", "é", "€", "\u{10ffff}"]).unwrap().bytes()),
                }
            }
            let mut validator = Utf8Validator::default();
            let mut start = 0;
            loop {
                let end = rng.usize(start..=text.len());
                let is_last = end == text.len() && rng.bool();
                let is_invalid =
                    str::from_utf8(&text[..end]).is_err_and(|e| is_last || e.error_len().is_some());
                assert_eq!(
                    validator.validate(&text[start..end], is_last).is_err(),
                    is_invalid,
                    "{text:x?} to {end}"
                );
                if is_last || is_invalid {
                    break;
                }
                start = end;
            }
        }
    }
}

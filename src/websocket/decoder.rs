//! Decodes frames into messages. Payload bytes are forwarded as they arrive, so nothing is buffered here.

use arrayvec::ArrayVec;

use super::close::FrameError;
use super::frame::{EndpointRole, FrameHeader, MAX_CONTROL_PAYLOAD, Mask, Opcode};
use super::utf8::Utf8Validator;
use crate::{Inbound, MessageKind};

#[derive(Default)]
pub struct FrameDecoder {
    /// The kind of the message in progress, if any.
    kind: Option<MessageKind>,
    /// The total payload length of that message's frames, including all of the current frame.
    message_len: usize,
    utf8: Utf8Validator,
    /// The payload bytes of the current frame that have not been received yet.
    remaining: usize,
    mask: Mask,
    is_final: bool,
}

impl FrameDecoder {
    pub fn is_inside_message(&self) -> bool {
        self.kind.is_some()
    }

    /// Decodes at most one frame, and returns the number of bytes consumed. A control frame is not consumed
    /// until it is complete, and is then passed to `on_control`.
    #[inline]
    pub fn decode(
        &mut self,
        data: &[u8],
        role: EndpointRole,
        inbound: &mut Inbound<'_>,
        on_control: impl FnOnce(Opcode, &[u8], &mut Inbound<'_>) -> Result<(), FrameError>,
    ) -> Result<usize, FrameError> {
        let mut rest = data;
        if self.remaining == 0 {
            let Some((mut header, after_header)) = FrameHeader::parse(data, role)? else { return Ok(0) };
            if header.opcode.is_control() {
                let Some((payload, rest)) = after_header.split_at_checked(header.length as usize) else {
                    return Ok(0);
                };
                let mut payload = ArrayVec::<u8, MAX_CONTROL_PAYLOAD>::from_iter(payload.iter().copied());
                header.mask.apply(&mut payload);
                on_control(header.opcode, &payload, inbound)?;
                return Ok(data.len() - rest.len());
            }
            self.begin_frame(&header, inbound.max_input())?;
            rest = after_header;
        }
        let (payload, rest) = rest.split_at(self.remaining.min(rest.len()));
        self.forward_payload(payload, inbound)?;
        Ok(data.len() - rest.len())
    }

    #[inline]
    fn begin_frame(&mut self, header: &FrameHeader, limit: usize) -> Result<(), FrameError> {
        match (header.opcode, self.kind) {
            (Opcode::Continuation, Some(_)) => {}
            (Opcode::Continuation, None) => return Err(FrameError::UnexpectedContinuation),
            (_, Some(_)) => return Err(FrameError::NestedMessage),
            (Opcode::Text, None) => self.kind = Some(MessageKind::Text),
            (_, None) => self.kind = Some(MessageKind::Binary),
        }
        if header.length > limit.saturating_sub(self.message_len) as u64 {
            return Err(FrameError::TooLong(limit));
        }
        self.remaining = header.length as usize;
        self.mask = header.mask;
        self.is_final = header.is_final;
        self.message_len += self.remaining;
        Ok(())
    }

    #[inline]
    fn forward_payload(&mut self, payload: &[u8], inbound: &mut Inbound<'_>) -> Result<(), FrameError> {
        self.remaining -= payload.len();
        let is_last = self.is_final && self.remaining == 0;
        let payload = inbound.write_mut(payload);
        self.mask.apply(payload);
        if self.kind == Some(MessageKind::Text) {
            self.utf8.validate(payload, is_last)?;
        }
        if is_last && let Some(kind) = self.kind.take() {
            self.message_len = 0;
            inbound.end_message(kind);
        }
        Ok(())
    }
}

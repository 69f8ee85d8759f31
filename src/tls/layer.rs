//! The TLS layer and its factory.

use std::sync::Arc;

use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;
use rustls::{ClientConfig, ServerConfig};

use super::info::TlsInfo;
use super::session::{PendingWrite, StepOutcome, TlsSession};
use super::sni::SniReader;
use crate::{CloseReason, Inbound, Layer, LayerError, LayerFactory, Outbound};

/// The maximum record length, with its header. Input is copied and decrypted in chunks of up to this size.
const MAX_RECORD_LEN: usize = 5 + 16 * 1024 + 2048;
/// A handshake message is buffered until it is complete, and rustls accepts up to 64 KiB.
const MAX_PARTIAL_INPUT_LEN: usize = 64 * 1024 + MAX_RECORD_LEN;

pub(super) enum TlsFactory {
    Server(Arc<ServerConfig>),
    Client(Arc<ClientConfig>, ServerName<'static>),
}

impl LayerFactory for TlsFactory {
    type Layer = TlsLayer;

    fn make(&self) -> Result<TlsLayer, LayerError> {
        let (session, server_name) = match self {
            Self::Server(config) => (
                TlsSession::Server(UnbufferedServerConnection::new(config.clone())?),
                SniReader::Pending(None),
            ),
            Self::Client(config, name) => (
                TlsSession::Client(UnbufferedClientConnection::new(config.clone(), name.clone())?),
                SniReader::Parsed(None),
            ),
        };
        Ok(TlsLayer { session, server_name, partial_input: Vec::new(), has_failed: false })
    }
}

pub(super) struct TlsLayer {
    session: TlsSession,
    server_name: SniReader,
    /// An incomplete record or handshake message. Deallocated while empty.
    partial_input: Vec<u8>,
    /// A fatal error ended the session, so nothing may be sent after its alert.
    has_failed: bool,
}

impl TlsLayer {
    /// Returns `None` during the handshake and after a failure.
    pub(super) fn info(&self) -> Option<TlsInfo> {
        let state = self.session.state();
        if self.has_failed || state.is_handshaking() {
            return None;
        }
        Some(TlsInfo {
            version: state.protocol_version()?,
            alpn_protocol: state.alpn_protocol().map(<[u8]>::to_vec),
            server_name: match &self.server_name {
                SniReader::Parsed(name) => name.as_deref().map(str::to_owned),
                SniReader::Pending(_) => None,
            },
            peer_certificates: state.peer_certificates().unwrap_or_default().to_vec(),
        })
    }

    fn decrypt(
        &mut self,
        mut ciphertext: &[u8],
        inbound: &mut Inbound<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<(), LayerError> {
        while !ciphertext.is_empty() {
            if self.partial_input.len() > MAX_PARTIAL_INPUT_LEN {
                return Err(format!(
                    "incomplete TLS handshake message exceeds {MAX_PARTIAL_INPUT_LEN} bytes"
                )
                .into());
            }
            let (chunk, rest) = ciphertext
                .split_at(ciphertext.len().min(MAX_RECORD_LEN - self.partial_input.len() % MAX_RECORD_LEN));
            let sni_result = self.server_name.read(chunk);
            self.partial_input.extend_from_slice(chunk);
            ciphertext = rest;
            let is_peer_closed = self.process_records(inbound, outbound)?;
            // Check the session's result first, since the session sends the alert. It may accept a
            // ClientHello that `SniReader` rejects, such as one after a warning alert. Fail then, since the
            // server name is unknown.
            sni_result?;
            if is_peer_closed {
                self.partial_input.clear();
                inbound.end();
                break;
            }
        }
        if self.partial_input.is_empty() {
            self.partial_input = Vec::new();
        }
        Ok(())
    }

    /// Processes all complete records in `partial_input`. Returns whether `close_notify` was received.
    fn process_records(
        &mut self,
        inbound: &mut Inbound<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<bool, LayerError> {
        let mut records = &mut self.partial_input[..];
        let mut is_peer_closed = false;
        loop {
            match self.session.step(
                &mut records,
                PendingWrite::Nothing,
                |plaintext| inbound.write(plaintext),
                outbound,
            )? {
                StepOutcome::Idle => break,
                // Another step would count rejected early data against `max_early_data_size` again.
                StepOutcome::Transmitted if self.session.state().is_handshaking() => break,
                StepOutcome::PeerClosed => is_peer_closed = true,
                StepOutcome::Progress | StepOutcome::Transmitted => {}
            }
        }
        let remaining_len = records.len();
        self.partial_input.drain(..self.partial_input.len() - remaining_len);
        Ok(is_peer_closed)
    }

    /// Sends the session's queued records, and then `write`.
    fn send(&mut self, write: PendingWrite<'_>, outbound: &mut Outbound<'_>) -> Result<(), LayerError> {
        // Pass `partial_input`, since the session holds offsets into it. It contains nothing to process yet.
        let mut records = &mut self.partial_input[..];
        while self.session.step(&mut records, write, |_| (), outbound)? != StepOutcome::Idle {}
        Ok(())
    }
}

impl Layer for TlsLayer {
    fn start(&mut self, outbound: &mut Outbound<'_>) {
        self.has_failed = self.send(PendingWrite::Nothing, outbound).is_err();
    }

    fn is_handshaking(&self) -> bool {
        self.session.state().is_handshaking()
    }

    fn decode(
        &mut self,
        ciphertext: &[u8],
        inbound: &mut Inbound<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<usize, LayerError> {
        let result = self.decrypt(ciphertext, inbound, outbound);
        if result.is_err() {
            self.has_failed = true;
            self.partial_input = Vec::new();
            // Send the alert. `step` emits queued records before it reads any input.
            while self.session.state().wants_write()
                && self.session.step(&mut &mut [][..], PendingWrite::Nothing, |_| (), outbound).is_ok()
            {
            }
        }
        result.map(|()| ciphertext.len())
    }

    fn has_partial_input(&self) -> bool {
        !self.partial_input.is_empty()
    }

    fn buffered_bytes(&self) -> usize {
        // Until the hello is whole, the reader of its server name has a copy, in a buffer that doubles too.
        let copy_count = if matches!(self.server_name, SniReader::Pending(_)) { 2 } else { 1 };
        self.partial_input.capacity() * copy_count
    }

    fn on_eof(&mut self) -> Result<(), LayerError> {
        if self.is_handshaking() {
            return Err("the peer closed the connection during the TLS handshake".into());
        }
        Err(CloseReason::Truncated.into())
    }

    fn encode(&mut self, plaintext: &[u8], outbound: &mut Outbound<'_>) -> Result<(), LayerError> {
        if self.has_failed {
            return Err("cannot write after a fatal TLS error".into());
        }
        self.send(PendingWrite::Data(plaintext), outbound)
    }

    fn close(&mut self, _: &CloseReason, outbound: &mut Outbound<'_>) {
        if !self.has_failed {
            self.has_failed = self.send(PendingWrite::CloseNotify, outbound).is_err();
        }
    }
}

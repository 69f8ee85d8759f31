//! Drives the state machine of an unbuffered rustls connection, for either side.

use std::mem;

use rustls::CommonState;
use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncodeTlsData, EncryptError, UnbufferedStatus, WriteTraffic,
};

use crate::{LayerError, Outbound};

pub(super) enum TlsSession {
    Server(UnbufferedServerConnection),
    Client(UnbufferedClientConnection),
}

/// What to encrypt when the session is ready for it.
#[derive(Clone, Copy)]
pub(super) enum PendingWrite<'a> {
    Nothing,
    Data(&'a [u8]),
    CloseNotify,
}

/// The result of `TlsSession::step`.
#[derive(PartialEq)]
pub(super) enum StepOutcome {
    Progress,
    /// The session has sent its handshake flight, and no complete record remains.
    Transmitted,
    PeerClosed,
    /// The `PendingWrite` is done, and the session needs more input.
    Idle,
}

impl TlsSession {
    pub(super) fn state(&self) -> &CommonState {
        match self {
            Self::Server(server) => server,
            Self::Client(client) => client,
        }
    }

    /// Runs one state transition, and advances `records` past the bytes that rustls discards.
    pub(super) fn step(
        &mut self,
        records: &mut &mut [u8],
        write: PendingWrite<'_>,
        mut on_plaintext: impl FnMut(&[u8]),
        outbound: &mut Outbound<'_>,
    ) -> Result<StepOutcome, LayerError> {
        let (discard, step) = match self {
            Self::Server(server) => match server.process_tls_records(records) {
                // The layer stack buffers early data until the handshake completes, which a replayed
                // ClientHello cannot do.
                UnbufferedStatus { discard, state: Ok(ConnectionState::ReadEarlyData(mut early_data)) } => {
                    while let Some(record) = early_data.next_record() {
                        on_plaintext(record?.payload);
                    }
                    (discard, Ok(StepOutcome::Progress))
                }
                status => (status.discard, handle_state(status, write, on_plaintext, outbound)),
            },
            Self::Client(client) => {
                let status = client.process_tls_records(records);
                (status.discard, handle_state(status, write, on_plaintext, outbound))
            }
        };
        *records = &mut mem::take(records)[discard..];
        step
    }
}

fn handle_state<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    write: PendingWrite<'_>,
    mut on_plaintext: impl FnMut(&[u8]),
    outbound: &mut Outbound<'_>,
) -> Result<StepOutcome, LayerError> {
    match (status.state?, write) {
        (ConnectionState::ReadTraffic(mut traffic), _) => {
            while let Some(record) = traffic.next_record() {
                on_plaintext(record?.payload);
            }
        }
        (ConnectionState::EncodeTlsData(record), _) => send_record(record, outbound)?,
        (ConnectionState::TransmitTlsData(records), _) => {
            records.done();
            return Ok(StepOutcome::Transmitted);
        }
        (ConnectionState::PeerClosed, _) => return Ok(StepOutcome::PeerClosed),
        (ConnectionState::WriteTraffic(traffic), _) => {
            return encrypt(traffic, write, outbound).map(|()| StepOutcome::Idle);
        }
        (_, PendingWrite::Data(_)) => {
            return Err("cannot write: the TLS session is not in a writable state".into());
        }
        _ => return Ok(StepOutcome::Idle),
    }
    Ok(StepOutcome::Progress)
}

/// rustls reports the required size in the error for a buffer that is too short.
fn send_record<Data>(
    mut record: EncodeTlsData<'_, Data>,
    outbound: &mut Outbound<'_>,
) -> Result<(), LayerError> {
    match record.encode(&mut []) {
        Err(EncodeError::InsufficientSize(size)) => record.encode(outbound.write_zeroes(size.required_size)),
        result => result,
    }?;
    Ok(())
}

fn encrypt<Data>(
    mut traffic: WriteTraffic<'_, Data>,
    write: PendingWrite<'_>,
    outbound: &mut Outbound<'_>,
) -> Result<(), LayerError> {
    let mut encrypt_into = |buffer: &mut [u8]| match write {
        PendingWrite::Nothing => Ok(0),
        PendingWrite::Data(plaintext) => traffic.encrypt(plaintext, buffer),
        PendingWrite::CloseNotify => traffic.queue_close_notify(buffer),
    };
    if let Err(error) = encrypt_into(&mut []) {
        let EncryptError::InsufficientSize(size) = error else { return Err(error.into()) };
        let length = encrypt_into(outbound.write_zeroes(size.required_size))?;
        if length != size.required_size {
            let expected = size.required_size;
            return Err(
                format!("the TLS provider wrote {length} bytes of records; expected {expected}").into()
            );
        }
    }
    Ok(())
}

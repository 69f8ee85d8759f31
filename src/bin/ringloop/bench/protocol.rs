//! Builds the client protocol from the options, and suggests options after a reply error.

use std::net::SocketAddr;

use anyhow::Result;
use ringloop_load::connection::{Transport, connect_tcp};
use ringloop_load::exchange::{Exchange, ExpectedReply, ReplyEnd};
use ringloop_load::hello::Hello;
use ringloop_load::reply_error::ReplyError;
use ringloop_load::tls;

use super::options::{Options, WorkloadKind};

/// Opens connections: TCP, then TLS, then the hello.
pub struct Connector {
    tls: Option<tls::Client>,
    hello: Option<Hello>,
}

impl Connector {
    pub fn new(options: &Options, kind: WorkloadKind) -> Result<Self> {
        let protocols: &[&str] = if options.http.is_some() { &["http/1.1"] } else { &[] };
        let reply_end = options.hello_reply.as_ref().or(options.reply_delimiter.as_ref());
        let hello = match &options.hello {
            Some(message) => Some(Hello::new(message, reply_end.map_or(&[], Vec::as_slice))),
            // The built-in server subscribes a connection at its first bytes.
            None if options.exec.is_empty() && kind == WorkloadKind::FanOut => Some(Hello::new(b"+", &[])),
            None => None,
        };
        Ok(Self { tls: options.tls.then(|| tls::Client::new(protocols)).transpose()?, hello })
    }

    pub fn connect(&self, server: SocketAddr) -> Result<Box<dyn Transport>> {
        let mut transport = connect_tcp(server)?;
        if let Some(client) = &self.tls {
            transport = client.wrap_transport(transport)?;
        }
        Ok(match &self.hello {
            Some(hello) => hello.wrap_transport(transport),
            None => transport,
        })
    }
}

/// Returns the exchange for `--http` or `--request`, or `None` for the default echo.
pub fn build_custom_exchange(options: &Options) -> Option<Exchange> {
    if let Some(path) = &options.http {
        let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n");
        return Some(Exchange::repeating(request.as_bytes(), ExpectedReply::Http));
    }
    let delimiter = options.reply_delimiter.clone().map(ReplyEnd::Delimiter);
    let reply = match options.reply_length.map(ReplyEnd::Length).or(delimiter) {
        Some(end) => ExpectedReply::Framed { prefix: options.reply_prefix.clone().unwrap_or_default(), end },
        None => ExpectedReply::Echo,
    };
    Some(Exchange::repeating(options.request.as_ref()?, reply))
}

/// Suggests options that may fix `error` from an `--exec` server.
pub fn suggest_options(error: &ReplyError, options: &Options, kind: WorkloadKind) -> String {
    let is_framed = options.reply_length.is_some() || options.reply_delimiter.is_some();
    let mut hints = vec![match error {
        ReplyError::Tls(_) => return "if the server does not use TLS, omit --tls".into(),
        _ if options.http.is_some() => "check the path of --http",
        _ if !is_framed => {
            "if the server is not an echo server, use --http, or --request with --reply-delimiter or --reply-length"
        }
        ReplyError::Mismatch(_) => "check --request and --reply-prefix",
        ReplyError::Closed => "check --request",
        ReplyError::ExtraData | ReplyError::Timeout(_) => {
            "check that --request is complete, and that --reply-delimiter or --reply-length matches its reply"
        }
    }];
    if options.hello.is_some() {
        hints.push("--hello-reply sets the terminator of the reply to --hello");
    } else if options.http.is_none() {
        hints.push("--hello sends a handshake first");
    }
    if kind == WorkloadKind::FanOut && options.subscribe.is_none() {
        hints.push("--subscribe sends a subscribe request on each connection");
    }
    if !options.tls {
        hints.push("--tls enables TLS");
    }
    if matches!(error, ReplyError::Timeout(_)) {
        hints.push("--timeout sets a longer timeout");
    }
    hints.join("; ")
}

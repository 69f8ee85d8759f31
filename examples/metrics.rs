//! An echo server whose loops Prometheus can scrape.
//!
//! ```text
//! cargo run --release --example metrics [ADDRESS] [METRICS_ADDRESS]
//! curl http://127.0.0.1:9464/metrics
//! ```

mod support;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use ringloop::{Conn, EventLoop, Framing, Handler, Idle, IdleKind, Metrics, Options};

type Series = (&'static str, MetricType, &'static str, fn(&Metrics) -> f64);

#[rustfmt::skip]
const SERIES: &[Series] = &[
    ("turns", Counter, "Turns of the loop.", |m| m.turns as f64),
    ("io_seconds", Counter, "Time spent on sockets.", |m| m.io_time.as_secs_f64()),
    ("task_seconds", Counter, "Time spent on tasks.", |m| m.task_time.as_secs_f64()),
    ("spin_seconds", Counter, "Time spent spinning.", |m| m.spin_time.as_secs_f64()),
    ("sleep_seconds", Counter, "Time spent asleep.", |m| m.sleep_time.as_secs_f64()),
    ("tasks", Counter, "Tasks started.", |m| m.tasks as f64),
    ("pending_tasks", Gauge, "Tasks waiting.", |m| m.pending_tasks as f64),
    ("pending_tail_tasks", Gauge, "Tail tasks waiting.", |m| m.pending_tail_tasks as f64),
    ("pending_timers", Gauge, "Timers set.", |m| m.pending_timers as f64),
    ("timers_fired", Counter, "Timers that fell due.", |m| m.timers_fired as f64),
    ("timer_lateness_seconds", Counter, "Their total lateness.", |m| m.timer_lateness.as_secs_f64()),
    ("connections", Gauge, "Open connections.", |m| m.connections as f64),
    ("received_bytes", Counter, "Bytes read.", |m| m.bytes_received as f64),
    ("sent_bytes", Counter, "Bytes sent.", |m| m.bytes_sent as f64),
    ("sends", Counter, "Sends.", |m| m.sends as f64),
    ("queued_output_bytes", Gauge, "Bytes in send queues.", |m| m.queued_output as f64),
    ("pauses", Counter, "Times that receiving was stopped.", |m| m.pauses as f64),
    ("buffer_exhaustions", Counter, "Times that the ring had no buffer.", |m| m.buffer_exhaustions as f64),
    ("system_calls", Counter, "System calls for waiting and I/O.", |m| m.system_calls as f64),
    ("wakeups", Counter, "Sleeps ended by another thread.", |m| m.wakeups as f64),
    ("stalls", Counter, "Tasks and callbacks that held the loop.", |m| m.stalls as f64),
];

/// Takes a snapshot of each loop at each scrape.
#[derive(Debug)]
struct LoopCollector(Vec<EventLoop>);

impl Collector for LoopCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let snapshots: Vec<_> = self
            .0
            .iter()
            .enumerate()
            .map(|(index, event_loop)| (index.to_string(), event_loop.metrics()))
            .collect();
        for &(name, kind, help, value) in SERIES {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (index, metrics) in &snapshots {
                let labels = [("loop", index.as_str())];
                match kind {
                    Counter => ConstCounter::new(value(metrics)).encode(family.encode_family(&labels)?)?,
                    _ => ConstGauge::new(value(metrics)).encode(family.encode_family(&labels)?)?,
                }
            }
        }
        let mut family = encoder.encode_descriptor("closed_connections", "Closes.", None, Counter)?;
        for (index, metrics) in &snapshots {
            for (reason, count) in metrics.closed_connections() {
                let labels = [("loop", index.as_str()), ("reason", reason)];
                ConstCounter::new(count).encode(family.encode_family(&labels)?)?;
            }
        }
        let mut family =
            encoder.encode_descriptor("turn_seconds", "How long turns work.", None, Histogram)?;
        for (index, metrics) in &snapshots {
            let bound = |limit: Duration| if limit == Duration::MAX { f64::MAX } else { limit.as_secs_f64() };
            let buckets: Vec<_> = metrics.turn_times().map(|(limit, count)| (bound(limit), count)).collect();
            let sum = metrics.io_time + metrics.task_time;
            let count = buckets.iter().map(|bucket| bucket.1).sum();
            let labels = [("loop", index.as_str())];
            family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(
                sum.as_secs_f64(),
                count,
                &buckets,
                None,
            )?;
        }
        Ok(())
    }
}

fn build_registry(loops: &[EventLoop]) -> Arc<Registry> {
    let mut registry = Registry::with_prefix("ringloop");
    registry.register_collector(Box::new(LoopCollector(loops.to_vec())));
    Arc::new(registry)
}

/// Replies to any HTTP request with the metrics, at the end of its headers.
struct ScrapeHandler(Arc<Registry>);

impl Handler for ScrapeHandler {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let mut lines = Framing::lines(8192).frames(data);
        while let Some(line) = lines.next(conn) {
            if line.is_empty() {
                let mut body = String::new();
                text::encode(&mut body, &self.0).expect("writing to a String cannot fail");
                let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
                let head =
                    format!("Content-Type: {kind}\r\nContent-Length: {}\r\nConnection: close", body.len());
                write!(conn, "HTTP/1.1 200 OK\r\n{head}\r\n\r\n{body}").ok();
                conn.close();
            }
        }
        lines.consumed()
    }

    fn on_idle(&mut self, conn: &mut Conn<'_>, _: Idle) {
        conn.close();
    }
}

struct Echo;

impl Handler for Echo {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(data);
        data.len()
    }
}

fn main() -> ExitCode {
    let address = support::get_argument(1, "127.0.0.1:7000");
    let metrics_address = support::get_argument(2, "127.0.0.1:9464");
    // Scrapes use a separate loop, so that they succeed while the other loops are stalled.
    let mut exporter = None;
    support::serve(|group| {
        let registry = build_registry(group.loops());
        let options = Options::new().idle(IdleKind::Write, Duration::from_secs(10));
        let metrics_server =
            exporter
                .insert(EventLoop::new()?)
                .listen_with(metrics_address, options, move || ScrapeHandler(registry.clone()))?;
        let server = group.listen(address, || Echo)?;
        eprintln!("metrics on http://{}/metrics", metrics_server.local_addr());
        Ok(server.local_addr())
    })
}

#[test]
fn a_scrape_gets_the_values_of_each_loop() {
    ringloop::testing::for_each_seed(20, |seed| {
        let test = ringloop::testing::TestLoop::new().scrambled(seed);
        test.accept(Echo).half_close();
        let prometheus = test.accept(ScrapeHandler(build_registry(std::slice::from_ref(test.handle()))));
        let reply = prometheus.ask("GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n");
        let (head, body) = str::from_utf8(&reply).unwrap().split_once("\r\n\r\n").unwrap();
        assert!(head.contains(&format!("Content-Length: {}\r\n", body.len())) && prometheus.saw_eof());
        for line in [
            r#"ringloop_connections{loop="0"} 1.0"#,
            r#"ringloop_received_bytes_total{loop="0"} 37.0"#,
            r#"ringloop_closed_connections_total{loop="0",reason="peer"} 1"#,
            r#"ringloop_turn_seconds_sum{loop="0"} 0.0"#,
            "# EOF",
        ] {
            assert!(body.lines().any(|actual| actual == line), "no {line} in {body}");
        }
    });
}

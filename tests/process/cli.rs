//! The `ringloop` CLI, run as a process.
//!
//! Latencies have only lower bounds, so that load on the machine cannot fail a test.

use std::io::{self, BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Command, Output, Stdio};
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{env, fs, thread};

use ringloop::{Backend, EventLoop};
use rustix::process::{Pid, Signal, kill_process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::Value;

use super::examples::launch::get_example_path;
use super::faulty_server::faulty_server_command;

const CLI_PATH: &str = env!("CARGO_BIN_EXE_ringloop");
const MILLISECOND: f64 = 1e6;

fn cli_command(arguments: &str) -> Command {
    let mut command = Command::new(CLI_PATH);
    command.args(arguments.split_whitespace()).env_remove("RINGLOOP_BACKEND").env_remove("RINGLOOP_WAIT");
    command
}

/// A short benchmark without CPU pinning, since other tests run concurrently.
fn bench_command(arguments: &str) -> Command {
    let duration = if arguments.contains("--duration") { "" } else { "--duration 20ms" };
    let rounds = if arguments.contains("--rounds") { "" } else { "--rounds 1" };
    cli_command(&format!("bench --no-pin {duration} {rounds} {arguments}"))
}

fn bench_faulty_server(fault: &str, arguments: &str) -> Command {
    let mut command = bench_command(&format!("--backends epoll {arguments}"));
    command.args(["--exec", &faulty_server_command(fault)]);
    command
}

/// Measures an example on every available backend.
fn bench_example(name: &str, arguments: &str) -> Command {
    let mut command = bench_command(arguments);
    command.args(["--exec", &format!("{:?} {{addr}}", get_example_path(name))]);
    command
}

/// Runs the CLI after `ulimit {limit}` in a shell.
fn cli_with_ulimit(limit: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit {limit} && exec \"$0\" {arguments}"), CLI_PATH]);
    command
}

fn run_for_stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn run_for_json(command: &mut Command) -> Value {
    serde_json::from_str(&run_for_stdout(command.arg("--json"))).unwrap()
}

fn get_first_stat(report: &Value, name: &str) -> f64 {
    report["workloads"][0]["results"][0][name].as_f64().unwrap()
}

#[track_caller]
fn assert_fails_with(command: &mut Command, cause: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8_lossy(&stderr);
    assert!(status.code().is_some_and(|code| code != 0), "{status} from {command:?}");
    assert_eq!(String::from_utf8_lossy(&stdout), "", "stdout must be empty on failure");
    assert_eq!(message.lines().count(), 1, "{message}");
    assert!(message.contains(cause), "{message:?} does not mention {cause:?}");
}

/// Runs `test` on a thread whose children are denied io_uring, as in a default container.
fn run_without_io_uring(test: fn()) {
    let run = move || {
        let denied = [(libc::SYS_io_uring_setup, Vec::new())].into();
        let deny = SeccompAction::Errno(libc::EPERM as u32);
        let arch = env::consts::ARCH.try_into().unwrap();
        let filter = SeccompFilter::new(denied, SeccompAction::Allow, deny, arch).unwrap();
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        test();
    };
    thread::spawn(run).join().unwrap();
}

#[test]
fn doctor_reports_the_selected_backend_and_every_limit() {
    let selected = EventLoop::builder().backend(Backend::Auto).build().unwrap().backend().kind().to_string();
    assert_eq!(run_for_json(cli_command("doctor").env("RINGLOOP_BACKEND", "epoll"))["backend"], "epoll");
    let report = run_for_stdout(&mut cli_command("doctor"));
    for expected in
        [&selected, "open files", "memlock", "backlog", "io_uring_disabled", "seccomp", "CPU quota"]
    {
        assert!(report.contains(expected), "no {expected} in {report}");
    }
}

#[test]
fn doctor_gives_the_fix_for_a_low_limit_and_a_bad_variable() {
    let report = run_for_stdout(cli_with_ulimit("-n 200", "doctor").env("RINGLOOP_BACKEND", "kqueue"));
    assert!(report.contains("200 (hard limit 200)") && report.contains("ulimit -n"), "{report}");
    assert!(report.contains("\"kqueue\" is not one of"), "{report}");
}

#[test]
fn doctor_strict_prints_the_report_and_fails_on_a_problem() {
    let Output { status, stdout, stderr } = cli_with_ulimit("-n 200", "doctor --strict").output().unwrap();
    assert_eq!(status.code(), Some(1));
    assert!(String::from_utf8_lossy(&stdout).contains("FIX  open files"));
    assert!(String::from_utf8_lossy(&stderr).contains("open files"));
    run_without_io_uring(|| {
        let errors = |backend| {
            cli_command("doctor --strict").env("RINGLOOP_BACKEND", backend).output().unwrap().stderr
        };
        assert!(String::from_utf8_lossy(&errors("auto")).contains("fix: io_uring"));
        assert!(!String::from_utf8_lossy(&errors("epoll")).contains("io_uring"));
    });
}

#[test]
fn without_io_uring_bench_reports_the_reason_and_measures_only_epoll() {
    run_without_io_uring(|| {
        let doctor = run_for_json(&mut cli_command("doctor"));
        assert_eq!(doctor["backend"], "epoll");
        let reason = doctor["fallback_reason"].as_str().unwrap();
        assert!(
            reason.contains(if cfg!(feature = "io-uring") { "seccomp" } else { "compiled out" }),
            "{reason}"
        );

        let report = run_for_stdout(&mut bench_command("-w round-trip"));
        assert!(
            report.contains(reason) && report.contains("| epoll") && !report.contains("| io_uring"),
            "{report}"
        );
        assert_fails_with(&mut bench_command("--backends io_uring"), reason);
    });
}

#[test]
fn every_workload_is_measured_on_every_available_backend() {
    let has_io_uring = run_for_json(&mut cli_command("doctor"))["backend"] == "io_uring";
    let backends: &[&str] = if has_io_uring { &["io_uring", "epoll"] } else { &["epoll"] };
    let report = run_for_json(&mut bench_command("--connections 8"));
    let workloads = report["workloads"].as_array().unwrap();
    let names: Vec<_> = workloads.iter().map(|workload| &workload["name"]).collect();
    assert_eq!(
        names,
        ["round-trip", "paced", "saturated", "pipelined", "bulk", "quiet", "fan-out", "churn", "idle"]
    );
    for workload in workloads {
        assert_eq!(workload["results"].as_array().unwrap().len(), backends.len());
        for (index, backend) in backends.iter().enumerate() {
            let stats = &workload["results"][index];
            assert_eq!(stats["backend"], *backend);
            assert_eq!(stats["held_a_ring"], *backend == "io_uring");
            assert!(stats["resident_bytes"].as_f64() > Some(0.0));
            for name in ["requests_per_second", "p50_ns", "cpu_ns_per_request", "system_calls_per_request"] {
                assert_eq!(stats[name].is_f64(), workload["name"] != "idle", "{name} of {workload}");
            }
        }
    }
}

#[test]
fn quantities_accept_unit_suffixes_and_separators() {
    for (input, bytes) in [("16k", 16 << 10), ("1MiB", 1 << 20), ("1.5KB", 1536), ("2,000", 2000)] {
        let report = run_for_json(&mut bench_command(&format!(
            "-b EPOLL -w Paced -c 2 --rate 0.1k/s --duration 10MS --size {input}"
        )));
        assert_eq!(report["workloads"][0]["request_bytes"], bytes);
        assert_eq!(report["workloads"][0]["rate"], 100);
        assert_eq!(report["round_seconds"], 0.01);
    }
}

#[test]
fn servers_are_compared_under_their_names_with_an_interval_for_each_ratio() {
    let mut command = bench_command("-w round-trip --rounds 3");
    for (name, fault) in [("Slow", "delay"), ("plain", "none"), ("THIRD", "none")] {
        command.args(["--exec", &format!("{name}={}", faulty_server_command(fault))]);
    }
    let workload = &run_for_json(&mut command)["workloads"][0];
    let names: Vec<_> =
        workload["results"].as_array().unwrap().iter().map(|stats| &stats["server"]).collect();
    assert_eq!(names, ["Slow", "plain", "THIRD"]);
    assert_eq!(
        (&workload["rounds"], workload["verdict"]["ratios"].as_array().unwrap().len()),
        (&3.into(), 2)
    );
    let [low, ratio, high] =
        ["low", "ratio", "high"].map(|name| workload["verdict"]["ratios"][0][name].as_f64());
    assert!(low.is_some() && low <= ratio && ratio <= high.or(ratio), "{workload}");
}

#[test]
fn an_inconclusive_workload_gets_extra_rounds_until_the_time_limit() {
    let rounds = |limit| {
        let arguments = format!("-b epoll,epoll -w idle -c 2 --duration 1ms --time-limit {limit}");
        run_for_json(&mut bench_command(&arguments))["workloads"][0]["rounds"].as_u64().unwrap()
    };
    assert_eq!(rounds("1ms"), 1);
    assert!(rounds("80s") >= 4);
}

#[test]
fn a_long_run_prints_its_estimated_duration_first() {
    let mut process =
        bench_command("-b epoll -w idle --rounds 5 --duration 1min").stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(process.stderr.take().unwrap()).lines().next();
    process.kill().and_then(|()| process.wait()).unwrap();
    assert!(line.unwrap().unwrap().starts_with("this will take about 6 minutes"));
}

#[test]
fn background_cpu_load_causes_a_warning() {
    let should_stop = std::sync::atomic::AtomicBool::new(false);
    let output = thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !should_stop.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let output = bench_command("-b epoll -w idle -c 1").output();
        should_stop.store(true, Ordering::Relaxed);
        output.unwrap()
    });
    assert!(String::from_utf8_lossy(&output.stdout).contains("Warning: the machine is busy"), "{output:?}");
}

#[track_caller]
fn assert_all_are_measured(command: &mut Command, workloads: usize) {
    let report = run_for_json(command);
    let all = report["workloads"].as_array().unwrap();
    let is_measured = |workload: &Value| {
        let results = workload["results"].as_array().unwrap();
        workload["name"] == "idle" || results.iter().all(|stats| stats["p50_ns"].is_f64())
    };
    assert!(all.len() == workloads && all.iter().all(is_measured), "{report}");
}

#[test]
fn each_connection_sends_its_own_hello_and_waits_for_the_reply() {
    assert_all_are_measured(
        &mut bench_faulty_server("hello", r"-c 4 --size 64 --hello I\x20{n}\n --hello-reply come!"),
        8,
    );
    assert_fails_with(&mut bench_faulty_server("hello", "-w round-trip"), "--hello sends a handshake first");
}

#[test]
fn http_supports_every_body_framing_and_reconnects_after_a_close() {
    for path in ["/ok", "ok", "http://localhost:80/ok"] {
        assert_all_are_measured(&mut bench_faulty_server("http", &format!("-c 4 --http {path}")), 6);
    }
    assert_all_are_measured(
        &mut bench_faulty_server("http-reset", "-c 4 -w pipelined --http / --duration 200ms"),
        1,
    );
    assert_fails_with(
        &mut bench_faulty_server("http", "--http /missing"),
        "answered 404 No (check the path of --http",
    );
    assert_fails_with(&mut bench_faulty_server("none", "--http /"), "not HTTP/1.1");
    assert_fails_with(&mut bench_faulty_server("http", r"--request GET\n\n"), "use --http");
}

#[cfg(feature = "hyper")]
#[test]
fn the_http_example_is_compared_with_its_router_on_tokio() {
    let mut command = bench_command("--http / -w pipelined,churn -c 2");
    for (name, example) in [("auto", "http"), ("epoll", "http"), ("tokio", "http_on_tokio")] {
        command.args([
            "--exec",
            &format!("{name}=RINGLOOP_BACKEND={name} {:?} {{addr}}", get_example_path(example)),
        ]);
    }
    assert_all_are_measured(&mut command, 2);
}

#[test]
fn tls_works_with_built_in_and_custom_servers() {
    assert_all_are_measured(&mut bench_command("--tls -c 4 --size 20k"), 9);
    assert_all_are_measured(
        &mut bench_example("tls_echo", "--tls -w saturated,churn -c 2 --hello hi --hello-reply hi"),
        2,
    );
    assert_fails_with(&mut bench_example("tls_echo", "-w round-trip"), "--tls enables TLS");
    assert_fails_with(&mut bench_faulty_server("none", "--tls -w round-trip"), "omit --tls");
}

#[test]
fn fan_out_works_with_a_custom_subscribe_request() {
    let publish = r"--request *3\r\n$7\r\nPUBLISH\r\n$1\r\nc\r\n$2\r\nhi\r\n --reply-delimiter hi\r\n -c 5";
    let subscribe = r"--subscribe *2\r\n$9\r\nSUBSCRIBE\r\n$1\r\nc\r\n --reply-prefix *3\r\n$7\r\nmessage";
    assert_all_are_measured(&mut bench_example("cache", &format!("{publish} {subscribe} --depth 3")), 1);
    assert_fails_with(
        &mut bench_example("cache", &format!("{publish} -w fan-out --timeout 2s")),
        "--subscribe",
    );
}

#[test]
fn an_injected_delay_raises_the_median() {
    let report = run_for_json(&mut bench_faulty_server("delay", "-w round-trip --duration 100ms"));
    assert!(get_first_stat(&report, "p50_ns") >= MILLISECOND, "{report}");
    assert!(get_first_stat(&report, "requests_per_second") <= 1000.0, "{report}");
    assert!(report["workloads"][0]["results"][0]["system_calls_per_request"].is_null());
}

#[test]
fn one_stall_shows_in_the_tail_because_latency_counts_from_when_a_request_was_due() {
    // Measured from the send, only one of the 1,000 requests would be slow instead of 100 (coordinated
    // omission).
    let report = run_for_json(&mut bench_faulty_server("stall", "-w paced -c 1 --rate 1000 --duration 1s"));
    let [p50, p99, p999] = ["p50_ns", "p99_ns", "p999_ns"].map(|name| get_first_stat(&report, name));
    assert!(p99 >= 85.0 * MILLISECOND && p999 >= 95.0 * MILLISECOND, "{report}");
    assert!(p50 < p99 - 40.0 * MILLISECOND, "{report}");
}

#[test]
fn a_rate_that_the_server_cannot_reach_is_reported() {
    assert!(
        run_for_stdout(&mut bench_faulty_server("delay", "-w paced -c 1 --rate 5k"))
            .contains("epoll did not keep up")
    );
}

#[test]
fn a_rate_that_the_generator_cannot_reach_is_reported() {
    let report = run_for_stdout(&mut bench_command("-b epoll -w paced -c 4 --rate 100M"));
    assert!(report.contains("the load generator was the limit"), "{report}");
}

#[test]
fn custom_replies_are_framed_by_delimiter_or_length() {
    for framing in [r"--reply-delimiter \r\n --reply-prefix +PONG", "--reply-length 7"] {
        let report = run_for_json(&mut bench_faulty_server(
            "pong",
            &format!(r"-w pipelined -c 2 --request PING\r\n {framing}"),
        ));
        assert_eq!(report["workloads"][0]["request_bytes"], 6);
        assert!(get_first_stat(&report, "requests_per_second") > 0.0);
    }
}

#[test]
fn an_invalid_option_fails_with_a_one_line_error() {
    for (arguments, cause) in [
        ("--size 16q", "16k"),
        ("--size 0", "between 1 and"),
        ("--connections 1,5", "--connections"),
        ("--duration soon", "500ms"),
        ("--duration 0", "between 1ms"),
        ("--rounds 0", "--rounds"),
        ("--workload fast", "saturated"),
        ("--wait nap", "adaptive"),
        ("--backends auto", "io_uring and epoll"),
        ("--server-cpus 100000", "CPU 100000"),
        ("--exec ./server", "{addr}"),
        ("--reply-length 5", "--exec"),
        ("--workload bulk --rate 5", "paced"),
        ("--svg /dev/null/latency.svg", "cannot write /dev/null/latency.svg"),
        ("--exec a={addr} --exec a={port}", "two servers are named a"),
        ("--exec {addr} --http /a\x7f", "/users?id=7"),
        ("--exec {addr} --http / -w fan-out", "fan-out"),
        ("--sise 1", "--size"),
    ] {
        assert_fails_with(&mut cli_command(&format!("bench {arguments}")), cause);
    }
}

#[test]
fn a_low_descriptor_limit_fails_with_a_one_line_error() {
    assert_fails_with(&mut cli_with_ulimit("-n 100", "bench --connections 500"), "ulimit -n");
}

#[test]
fn a_server_that_does_not_start_fails_with_a_one_line_error() {
    assert_fails_with(
        bench_command("").args(["--exec", "echo no room on {port} >&2; exit 3"]),
        "3); stderr: no room on",
    );
    assert_fails_with(
        bench_command("--timeout 50ms").args(["--exec", "sleep 60 # {addr}"]),
        "did not listen",
    );
}

#[test]
fn an_invalid_reply_fails_with_a_one_line_error() {
    assert_fails_with(&mut bench_faulty_server("corrupt", ""), "not an echo");
    assert_fails_with(&mut bench_faulty_server("close", ""), "closed a connection");
    assert_fails_with(&mut bench_faulty_server("silent", "--timeout 2s"), "no complete reply within 2s");
    assert_fails_with(
        &mut bench_faulty_server("pong", r"--request PING\n --reply-length 5"),
        "more than one reply",
    );
    assert_fails_with(
        &mut bench_faulty_server("pong", r"--request PING\n --reply-length 7 --reply-prefix +OK"),
        "+PONG",
    );
}

#[test]
fn the_server_is_killed_when_the_cli_exits_or_is_killed() {
    for signal in [None, Some(Signal::INT), Some(Signal::TERM), Some(Signal::KILL)] {
        let liveness_listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let duration = if signal.is_some() { "10s" } else { "20ms" };
        let mut command = bench_faulty_server("delay", &format!("-w round-trip --duration {duration}"));
        command
            .env("LIVENESS_ADDRESS", liveness_listener.local_addr().unwrap().to_string())
            .stdout(Stdio::null());
        crate::support::restore_sigint();
        let mut process = command.spawn().unwrap();
        let (server, _) = liveness_listener.accept().unwrap();
        if let Some(signal) = signal {
            kill_process(Pid::from_child(&process), signal).unwrap();
        }
        process.wait().unwrap();
        server.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        assert_eq!(io::read_to_string(server).ok().as_deref(), Some(""), "the server outlived {signal:?}");
    }
}

#[test]
fn the_exec_command_is_escaped_in_svg_and_json() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("latency.svg");
    let script = ": '<script>&\"\u{1}'; \"$TOOL\" serve {addr} epoll sleep 1";
    let report = run_for_json(
        bench_command("-b epoll -w round-trip")
            .args(["--exec", script, "--svg"])
            .arg(&path)
            .env("TOOL", CLI_PATH),
    );
    assert_eq!(report["command"], script);
    let svg = fs::read_to_string(path).unwrap();
    assert!(
        svg.contains("&lt;script&gt;&amp;") && !svg.contains("<script") && !svg.contains('\u{1}'),
        "{svg}"
    );
    assert!(svg.contains("<polyline") && svg.contains("epoll, p50"), "{svg}");
}

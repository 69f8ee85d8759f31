//! A loop with a manual clock and a real selector, and the clients of its flows.
//!
//! The test loop's script has no listener and no UDP socket, so the sockets are real. Streams are Unix sockets, on
//! which a write is readable when it returns. Only [`run_call`] and an idle loop move the clock.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::Write;
use std::net::UdpSocket;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use crate::backend::{Backend, choose};
use crate::clock::{Clock, Time};
use crate::net::{Reactor, SharedFlow, yield_task};
use crate::selector::Context;
use crate::task::Scheduler;
use crate::{CloseReason, Conn, Datagram, DatagramHandler, EventLoop, Handler, LocalLoop, Udp, local};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Connection,
    Udp,
    /// A listener whose clients leave at once. Their closes take `close_cost`.
    Listener {
        close_cost: u64,
    },
    /// Deferred as the steps of a broadcast are.
    FanOut,
    Timeouts,
    /// A repeating timer that is always due.
    Timer,
    /// A future that always yields.
    Future,
    /// A task that always submits another.
    Task,
}

impl Kind {
    pub fn is_task(self) -> bool {
        matches!(self, Self::Timer | Self::Future | Self::Task)
    }
}

/// Times are in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct FlowSpec {
    pub kind: Kind,
    /// What one call takes.
    pub cost: u64,
    pub client_count: usize,
    /// Between the end of a client's call and its next request. With none, the flow is backlogged.
    pub think_time: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub time: u64,
    pub call_count: u64,
    /// The most time that backlogged sockets got while one of its requests waited.
    pub max_wait: u64,
    pub max_open_count: usize,
}

enum Client {
    None,
    Stream(UnixStream),
    Datagrams(UdpSocket),
    Dialler(PathBuf),
}

struct FlowState {
    spec: FlowSpec,
    client: Client,
    /// When each client that is thinking sends its request.
    send_times: VecDeque<u64>,
    /// [`Simulation::backlog_time`] when each unanswered request was sent.
    requests: VecDeque<u64>,
    open_count: usize,
    totals: Totals,
}

struct Simulation {
    clock: Clock,
    flows: Vec<FlowState>,
    /// The time of all backlogged flows that are not tasks.
    backlog_time: u64,
}

thread_local! {
    static SIMULATION: RefCell<Option<Simulation>> = const { RefCell::new(None) };
}

fn with_simulation<T>(action: impl FnOnce(&mut Simulation) -> T) -> Option<T> {
    SIMULATION.with_borrow_mut(|simulation| simulation.as_mut().map(action))
}

impl Simulation {
    fn now(&self) -> u64 {
        (self.clock.now() - Time::ZERO).as_micros() as u64
    }

    /// Moves the clock, and sends the requests that are due by then.
    fn advance(&mut self, time: u64) {
        self.clock.set(self.clock.now() + Duration::from_micros(time));
        let now = self.now();
        for flow in &mut self.flows {
            while flow.send_times.pop_front_if(|send_time| *send_time <= now).is_some() {
                flow.requests.push_back(self.backlog_time);
                match &mut flow.client {
                    Client::None => {}
                    Client::Stream(stream) => stream.write_all(b"?").unwrap(),
                    Client::Datagrams(socket) => _ = socket.send(b"?").unwrap(),
                    Client::Dialler(path) => drop(UnixStream::connect(path).unwrap()),
                }
            }
        }
    }

    fn spend(&mut self, index: usize, time: u64) {
        let flow = &mut self.flows[index];
        flow.totals.time += time;
        flow.totals.call_count += 1;
        if flow.spec.think_time.is_none() && !flow.spec.kind.is_task() {
            self.backlog_time += time;
        }
        self.advance(time);
    }
}

/// Serves one request of a flow. Returns false if the simulation has ended.
fn run_call(index: usize) -> bool {
    with_simulation(|simulation| {
        let (now, flow) = (simulation.now(), &mut simulation.flows[index]);
        let FlowSpec { cost, think_time, .. } = flow.spec;
        let wait = simulation.backlog_time - flow.requests.pop_front().expect("a request was sent");
        flow.totals.max_wait = flow.totals.max_wait.max(wait);
        flow.send_times.push_back(now + cost + think_time.unwrap_or(0));
        simulation.spend(index, cost);
    })
    .is_some()
}

/// The handler of the flow with this index.
struct Server(usize);

impl Server {
    /// Changes the count of open connections if the flow is a listener, and returns its `close_cost`.
    fn count_connection(&self, change: isize) -> Option<u64> {
        with_simulation(|simulation| {
            let flow = &mut simulation.flows[self.0];
            let Kind::Listener { close_cost } = flow.spec.kind else { return None };
            flow.open_count = flow.open_count.strict_add_signed(change);
            flow.totals.max_open_count = flow.totals.max_open_count.max(flow.open_count);
            Some(close_cost)
        })?
    }
}

impl Handler for Server {
    fn on_open(&mut self, _: &mut Conn<'_>) {
        if self.count_connection(1).is_some() {
            run_call(self.0);
        }
    }

    fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
        run_call(self.0);
        data.len()
    }

    fn on_close(&mut self, _: &mut Conn<'_>, _: CloseReason) {
        if let Some(close_cost) = self.count_connection(-1) {
            with_simulation(|simulation| simulation.spend(self.0, close_cost));
        }
    }
}

impl DatagramHandler for Server {
    fn on_datagram(&mut self, _: &Udp, _: Datagram<'_>) {
        run_call(self.0);
    }
}

/// Queues the next call of a flow that has no socket.
fn queue_call(index: usize, kind: Kind) {
    let call = move || {
        if run_call(index) {
            queue_call(index, kind);
        }
    };
    match kind {
        Kind::FanOut => Reactor::in_task().defer(SharedFlow::FanOut, call),
        Kind::Timeouts => _ = Scheduler::in_task().set_timer(Time::ZERO, call),
        Kind::Future => yield_task(call),
        _ => local::execute(call).unwrap(),
    }
}

fn start_flow(event_loop: &EventLoop, index: usize, spec: FlowSpec, path: PathBuf) -> Client {
    match spec.kind {
        Kind::Connection | Kind::Listener { .. } => {
            event_loop.listen(&path, move || Server(index)).unwrap();
            if spec.kind == Kind::Connection {
                return Client::Stream(UnixStream::connect(path).unwrap());
            }
            return Client::Dialler(path);
        }
        Kind::Udp => {
            let (server, client) =
                (UdpSocket::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
            client.connect(server.local_addr().unwrap()).unwrap();
            local::bind_udp(server, Server(index)).unwrap();
            return Client::Datagrams(client);
        }
        Kind::Timer => {
            let period = Duration::from_micros(spec.cost);
            local::schedule_at_fixed_rate(Duration::ZERO, period, move || _ = run_call(index)).unwrap();
        }
        kind => local::execute(move || queue_call(index, kind)).unwrap(),
    }
    Client::None
}

/// Runs the loop for `duration`, and returns what each flow has got in that time.
fn run_for(local_loop: &mut LocalLoop, duration: u64) -> Vec<Totals> {
    let get_now = || with_simulation(|simulation| simulation.now()).unwrap();
    let end = get_now() + duration;
    while get_now() < end {
        let before = get_now();
        local_loop.turn(Duration::ZERO).unwrap();
        if get_now() == before {
            with_simulation(|simulation| simulation.advance(1));
        }
    }
    let take_totals = |simulation: &mut Simulation| {
        let take = |flow: &mut FlowState| {
            let wait = flow.requests.front().map_or(0, |sent| simulation.backlog_time - sent);
            Totals { max_wait: flow.totals.max_wait.max(wait), ..std::mem::take(&mut flow.totals) }
        };
        simulation.flows.iter_mut().map(take).collect()
    };
    with_simulation(take_totals).unwrap()
}

/// Runs `specs` for `warm_up` and then for `duration`, and returns the totals of the second. `None` means that
/// `backend` is not available.
pub fn simulate(
    backend: Backend,
    io_ratio: u32,
    specs: &[FlowSpec],
    warm_up: u64,
    duration: u64,
) -> Option<Vec<Totals>> {
    let (clock, directory) = (Clock::manual(), tempfile::tempdir().unwrap());
    let selector = choose(backend, 256, &[Context::new(clock.clone()).unwrap()]).ok()?.1.remove(0);
    let mut local_loop =
        EventLoop::builder().io_ratio(io_ratio).build_simulated(clock.clone(), selector).unwrap();
    let start = |(index, &spec): (usize, &FlowSpec)| FlowState {
        spec,
        client: start_flow(local_loop.handle(), index, spec, directory.path().join(index.to_string())),
        send_times: vec![0; spec.client_count].into(),
        requests: VecDeque::new(),
        open_count: 0,
        totals: Totals::default(),
    };
    let mut simulation =
        Simulation { clock, flows: specs.iter().enumerate().map(start).collect(), backlog_time: 0 };
    simulation.advance(0);
    SIMULATION.set(Some(simulation));
    run_for(&mut local_loop, warm_up);
    let totals = run_for(&mut local_loop, duration);
    SIMULATION.set(None);
    // A graceful shutdown would wait for a clock that stands still.
    local_loop.handle().shutdown_now();
    Some(totals)
}

//! The order of work, with made-up sockets and costs.

use super::*;
use crate::selector::READ_SIZE;

fn elapsed(time: Micros, off_cpu: Micros) -> MeasuredTime {
    MeasuredTime { time: Duration::from_micros(time.into()), off_cpu: Duration::from_micros(off_cpu.into()) }
}

/// Sockets that always have more to do, each share at a fixed cost.
struct Model {
    queue: WorkQueue,
    costs: Vec<Micros>,
    spent: Vec<Micros>,
    /// The part of the next share in which the thread is preempted.
    preemption: Micros,
}

impl Model {
    fn saturated(costs: &[Micros]) -> Self {
        let (queue, spent) = (WorkQueue::default(), vec![0; costs.len()]);
        let mut model = Self { queue, costs: costs.into(), spent, preemption: 0 };
        for socket in (0..costs.len() as u32).map(SocketId) {
            model.queue.add_socket(socket, false);
            model.queue.push(socket, Work::Completions);
        }
        model.run(2000);
        model.spent.fill(0);
        model
    }

    /// Returns the sockets that were served.
    fn turn(&mut self) -> Vec<SocketId> {
        self.queue.begin_turn().unwrap();
        let (mut spent, mut served) = (0, Vec::new());
        while spent < SHORT_QUANTUM && self.queue.peek().is_some() {
            let job = self.queue.pop().unwrap();
            let cost = job.socket.map_or(job.estimate, |socket| self.costs[socket.index()]);
            let off_cpu = std::mem::take(&mut self.preemption);
            let elapsed = elapsed(cost - SHARE_COST + off_cpu, off_cpu);
            spent += self.queue.finish((job.shared_flow, job.socket), job.estimate, elapsed, 0);
            if let Some(socket) = job.socket {
                self.spent[socket.index()] += cost;
                served.push(socket);
            }
        }
        self.queue.end_turn(Time::ZERO);
        self.queue.set_time(Time::ZERO);
        served
    }

    fn run(&mut self, turn_count: usize) {
        for _ in 0..turn_count {
            for socket in self.turn() {
                self.queue.push(socket, Work::Completions);
            }
        }
    }

    /// Adds a socket, and returns how many turns go to others before each of its requests.
    fn count_waits(&mut self, idle_turns: usize, costs: &[Micros]) -> Vec<usize> {
        let client = SocketId(self.costs.len() as u32);
        self.queue.add_socket(client, false);
        self.costs.push(0);
        self.spent.push(0);
        let count_wait = |&cost| {
            self.run(idle_turns);
            self.costs[client.index()] = cost;
            self.queue.push(client, Work::Completions);
            let is_served = |_: &usize| {
                let served = self.turn();
                for &socket in served.iter().filter(|&&socket| socket != client) {
                    self.queue.push(socket, Work::Completions);
                }
                served.contains(&client)
            };
            (0..).find(is_served).unwrap()
        };
        costs.iter().map(count_wait).collect()
    }
}

#[test]
fn small_requests_never_wait_for_the_backlog_even_after_a_slow_share() {
    let mut model = Model::saturated(&[60; 200]);
    assert_eq!(model.count_waits(10, &[5, 5, 5, 5, 100, 5, 5, 5, 5, 20, 20, 20, 5]), [0; 13]);
}

#[test]
fn costly_requests_do_not_wait_while_they_need_less_than_an_equal_share() {
    let mut model = Model::saturated(&[100; 20]);
    assert_eq!(model.count_waits(1001, &[5000; 5]), [0; 5]);
    let waits = model.count_waits(100, &[5000; 5]);
    assert!(waits[1..].iter().all(|&wait| wait > 500), "{waits:?}");
}

#[test]
fn backlogged_sockets_get_equal_time_whatever_a_share_costs_them() {
    let mut model = Model::saturated(&[5, 60, 60, 100, 250, 10_000]);
    model.run(40_000);
    let (least, most) = (model.spent.iter().min().unwrap(), model.spent.iter().max().unwrap());
    assert!(*least > 100_000 && most - least <= 10_000 + QUANTUM, "{:?}", model.spent);
}

#[test]
fn a_preemption_costs_the_interrupted_socket_no_more_than_one_share() {
    let mut model = Model::saturated(&[60; 10]);
    model.preemption = 100_000;
    model.run(100);
    assert!(model.spent.iter().all(|&spent| spent >= 9 * 60), "{:?}", model.spent);
}

#[test]
fn an_isolated_slow_share_is_put_down_to_an_interrupt_and_a_repeated_one_is_not() {
    let mut flow = Flow::new(Flags::empty());
    let charge_share = |time| {
        flow.begin_share(0);
        let charge = flow.add_time(time, 0);
        flow.settle();
        charge
    };
    assert_eq!([1, 200, 1, 200, 1, 200].map(charge_share), [1, 6, 1, 200, 1, 200]);
}

#[test]
fn a_call_that_keeps_blocking_is_charged_in_full() {
    let mut flow = Flow::new(Flags::empty());
    let charge_share = |_| {
        flow.flags |= Flags::UNSETTLED;
        let charge = flow.add_time(5000, 5000);
        flow.settle();
        charge
    };
    assert_eq!([(); 16].map(charge_share)[10..], [5000; 6]);
}

#[test]
fn a_flow_saves_no_more_than_a_burst_while_it_is_idle() {
    let mut model = Model::saturated(&[64; 4]);
    model.run(10_000);
    (0..10_000).for_each(|_| model.queue.push_shared(SharedFlow::Closes, Work::Timeout, None));
    model.run(500);
    model.spent.fill(0);
    let waiting_before = model.queue.shared_flows[SharedFlow::Closes as usize].1.len();
    model.run(600);
    let close_count = waiting_before - model.queue.shared_flows[SharedFlow::Closes as usize].1.len();
    let close_time = close_count as Micros * LIFE_CYCLE_COST;
    assert!(close_time.abs_diff(model.spent[0]) <= QUANTUM, "{close_time} beside {:?}", model.spent);
}

/// The read sizes of a socket that always has input, which takes `get_time` to handle.
fn get_read_sizes(get_time: fn(usize) -> usize) -> Vec<usize> {
    let mut flow = Flow::new(Flags::empty());
    let serve_share = |_| {
        let size = flow.read_size();
        flow.flags |= Flags::UNSETTLED;
        flow.add_read(size);
        flow.add_time(get_time(size) as Micros, 0);
        flow.settle();
        size
    };
    (0..20).map(serve_share).collect()
}

#[test]
fn reads_shrink_only_where_that_shortens_a_share() {
    assert_eq!(get_read_sizes(|bytes| bytes / 4096)[1..], [READ_SIZE; 19], "a transfer");
    assert_eq!(get_read_sizes(|bytes| bytes / 64)[2..], [4096; 18], "a deep pipeline");
    assert_eq!(get_read_sizes(|bytes| bytes)[3..], [2048; 17], "a pipeline of slow requests");
    assert!(get_read_sizes(|_| 1000)[10..].iter().all(|&size| size >= READ_SIZE / 2), "a slow call");
}

#[test]
fn a_socket_takes_at_most_20_bytes() {
    assert!(size_of::<Flow>() <= 20);
}

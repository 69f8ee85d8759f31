//! Input delivery, read pauses, `need` and `max_input`.

use std::io::Write;
use std::net::Shutdown;

use ringloop::{CloseReason, local};

use super::manual_loop::*;

fn assert_echoes_random_chunks(backend: Backend, recorder: RecordingHandler) {
    let manual = ManualLoop::new(backend);
    let client = manual.accept(Options::new(), &recorder);
    let data = random_bytes(1, MIB);
    manual.with_peer(|| {
        let mut random = fastrand::Rng::with_seed(2);
        let mut rest = &data[..];
        while !rest.is_empty() {
            let length = random.usize(1..=rest.len().min(20_000));
            assert_echoes(&client, rest.split_off(..length).unwrap());
        }
    });
    assert!(recorder.consumed() == data);
}

on_both_backends!(
    fn random_chunks_are_echoed_intact(backend: Backend) {
        assert_echoes_random_chunks(backend, RecordingHandler::echo());
    }

    fn random_chunks_are_echoed_intact_with_a_pause_after_every_read(backend: Backend) {
        assert_echoes_random_chunks(
            backend,
            RecordingHandler::with_data_hook(|conn, data| {
                let id = conn.id();
                let chunk = data.len().min(1500);
                conn.write(&data[..chunk]);
                conn.pause_reading();
                local::execute(move || _ = id.with(|conn| conn.resume_reading())).unwrap();
                chunk
            }),
        );
    }

    fn a_pause_in_on_open_delays_data_and_eof_until_the_resume(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new().on(Open, |conn| conn.pause_reading());
        let mut client = manual.accept(Options::new(), &recorder);
        client.write_all(b"early").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        manual.run_until_idle();
        assert_eq!(recorder.events(), [Open]);
        assert!(recorder.with(|conn| conn.is_paused()));

        recorder.with(|conn| conn.resume_reading());
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.events(), [Open, Data, Eof, Closed("peer")]);
        assert_eq!(recorder.consumed(), b"early");
    }

    fn each_resume_gives_one_callback_to_a_handler_that_pauses_in_it(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::with_data_hook(|conn, _| {
            conn.pause_reading();
            1
        });
        let mut client = manual.accept(Options::new(), &recorder);
        client.write_all(&random_bytes(1, 50_000)).unwrap();
        for calls in 1..=3 {
            manual.run_until("a byte is consumed", || recorder.consumed().len() >= calls);
            manual.run_until_idle();
            assert_eq!(recorder.record().data_lengths.len(), calls);
            recorder.with(|conn| conn.resume_reading());
        }
    }

    fn a_pause_applies_backpressure_and_loses_no_input(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        // Input that arrives during a pause does not count against `max_input`.
        let client = manual.accept(Options::new().max_input(100), &recorder);
        recorder.with(|conn| conn.pause_reading());
        let written = manual.write_until_paused(&client);
        manual.run_until_idle();
        assert_eq!(recorder.events(), [Open]);
        assert!(manual.metrics().bytes_received <= 2 * MIB as u64);

        recorder.with(|conn| conn.resume_reading());
        manual.run_until_consumed(&recorder, &vec![7; written]);
    }

    fn pausing_and_resuming_in_one_turn_keeps_the_order(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let mut client = manual.accept(Options::new(), &recorder);
        let data = random_bytes(1, 8 * MIB);
        let id = recorder.id();
        let mut random = fastrand::Rng::with_seed(3);
        let toggle = move || {
            for _ in 0..3 {
                id.with(|conn| if random.bool() { conn.pause_reading() } else { conn.resume_reading() });
            }
        };
        let period = std::time::Duration::from_micros(50);
        let _toggling = local::schedule_with_fixed_delay(period, period, toggle).unwrap();
        manual.with_peer(|| client.write_all(&data).unwrap());
        manual.run_until_consumed(&recorder, &data);
    }

    fn input_before_a_reset_is_delivered_after_a_resume(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let mut client = manual.accept(Options::new(), &recorder);
        recorder.with(|conn| conn.pause_reading());
        client.write_all(b"last words").unwrap();
        reset(client);
        manual.run_until_idle();
        assert_eq!(recorder.events(), [Open]);

        recorder.with(|conn| conn.resume_reading());
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.events(), [Open, Data, Closed("io")]);
        assert_eq!(recorder.consumed(), b"last words");
    }

    fn on_eof_receives_the_unconsumed_input(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::with_data_hook(|_, data| data.len() / 4 * 4);
        let mut client = manual.accept(Options::new(), &recorder);
        client.write_all(b"fourfive!?").unwrap();
        drop(client);
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.consumed(), b"fourfive");
        assert_eq!(recorder.record().unconsumed_at_eof, b"!?");
    }

    fn need_delays_on_data_until_that_length_is_buffered_and_applies_once(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new().on(Open, |conn| conn.need(MIB));
        let mut client = manual.accept(Options::new(), &recorder);
        let data = random_bytes(1, MIB);
        manual.with_peer(|| client.write_all(&data).unwrap());
        manual.run_until_consumed(&recorder, &data);
        client.write_all(b"!").unwrap();
        manual.run_until("the next byte is delivered", || recorder.record().data_lengths.len() > 1);
        assert_eq!(recorder.record().data_lengths, [MIB, 1]);
    }

    fn a_need_satisfied_by_the_rest_of_the_same_read_calls_on_data_again(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::with_data_hook(|conn, data| match data {
            [b'#', ..] => {
                conn.need(4);
                1
            }
            body => body.len(),
        });
        let mut client = manual.accept(Options::new(), &recorder);
        client.write_all(b"#body").unwrap();
        manual.run_until_event(&recorder, Data);
        manual.run_until_idle();
        assert_eq!(recorder.consumed(), b"#body");
    }

    fn a_need_above_max_input_closes_before_the_bytes_arrive(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new().on(Open, |conn| conn.need(16 * MIB + 1));
        let _client = manual.accept(Options::new(), &recorder);
        assert!(
            matches!(manual.run_until_closed(&recorder), CloseReason::InputLimit(limit) if limit == 16 * MIB)
        );
    }

    fn exceeding_max_input_by_one_byte_closes_only_that_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let non_consuming = RecordingHandler::with_data_hook(|_, _| 0);
        let echoing = RecordingHandler::echo();
        let options = Options::new().max_input(1000);
        let mut client = manual.accept(options.clone(), &non_consuming);
        let other = manual.accept(options, &echoing);
        client.write_all(&[0; 1000]).unwrap();
        manual.run_until("all 1000 bytes are delivered", || {
            non_consuming.record().data_lengths.last() == Some(&1000)
        });
        assert!(non_consuming.with(|conn| conn.is_open()));

        client.write_all(&[0]).unwrap();
        assert_eq!(
            manual.run_until_closed(&non_consuming).to_string(),
            "unconsumed input exceeded max_input (1000 bytes)"
        );
        manual.with_peer(|| assert_echoes(&other, &[1; 5000]));
    }

    fn a_deep_pipeline_buffers_at_most_max_input_plus_one_burst(backend: Backend) {
        const REQUEST_LEN: usize = KIB;
        fn reply_and_flush(conn: &mut ringloop::Conn<'_>, data: &[u8]) -> usize {
            let mut frames = ringloop::Framing::fixed(REQUEST_LEN).frames(data);
            while frames.next(conn).is_some() {
                conn.write(&[7; 16 * KIB]);
                conn.flush();
            }
            frames.consumed()
        }
        fn defer_one_reply(conn: &mut ringloop::Conn<'_>, data: &[u8]) -> usize {
            if data.len() < REQUEST_LEN {
                return 0;
            }
            conn.pause_reading();
            let reply = |_: &mut RecordingHandler, conn: &mut ringloop::Conn<'_>, ()| {
                conn.write(&[7; 16 * KIB]);
                conn.resume_reading();
            };
            conn.defer(reply).send(());
            REQUEST_LEN
        }
        for reply in [reply_and_flush, defer_one_reply] {
            let manual = ManualLoop::new(backend);
            let recorder = RecordingHandler::with_data_hook(reply);
            let client = manual.accept(with_small_send_buffer(Options::new().max_input(64 * KIB)), &recorder);
            manual.with_peer(|| {
                std::thread::scope(|scope| {
                    scope.spawn(|| (&client).write_all(&vec![0; 3000 * REQUEST_LEN]).unwrap());
                    (0..3000).for_each(|_| _ = read_exactly(&client, 16 * KIB));
                })
            });
            let largest = recorder.record().data_lengths.iter().copied().max().unwrap();
            assert!(largest <= (64 + 640) * KIB, "{largest} bytes were buffered");
        }
    }

    fn consuming_more_than_was_delivered_closes_the_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::with_data_hook(|_, data| data.len() + 1);
        manual.accept(Options::new(), &recorder).write_all(b"x").unwrap();
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.events(), [Open, Data, Closed("panic")]);
    }
);

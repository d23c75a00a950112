//! Any sequence of events, however unlike a real server's, leaves the books balanced.

use std::time::Duration;

use fastrand::Rng;

use super::world::sum_overhead;
use crate::meter::*;
use crate::units::{Joules, Seconds, Usage};

fn count(random: &mut Rng) -> u64 {
    random.choice([0, 1, 3, 40, 900, 200_000, 1 << 40]).unwrap()
}

fn prompt(random: &mut Rng) -> Prompt {
    Prompt { tokens: count(random), cached: random.bool().then(|| count(random)) }
}

fn ending(random: &mut Rng) -> Ending {
    let mut time = || (random.u8(..3) == 0).then(|| Duration::from_millis(count(random)));
    let timings = Timings { load: time(), decode: time() };
    match random.u8(..6) {
        0 => Ending::Void,
        1 => Ending::Uncounted,
        _ => Ending::Counted { prompt: prompt(random), output_tokens: count(random), timings },
    }
}

fn plan(random: &mut Rng) -> Plan {
    Plan {
        caller: random.u64(..3),
        prompt_tokens: count(random),
        streamed: random.bool(),
        generates: random.u8(..4) > 0,
        choices: random.choice([1, 1, 1, 4]).unwrap(),
        max_output_tokens: random.bool().then(|| count(random)),
    }
}

fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut meter =
        Meter::new(Assumptions { busy_watts: 300.0, idle_watts: 60.0, idle_is_fixed: false }, Learned::new());
    let (mut now, mut read_until, mut read) = (Duration::ZERO, Duration::ZERO, Joules::default());
    let (mut tickets, mut booked, models) = (Vec::new(), Usage::default(), random.choice([1, 1, 2, 14]).unwrap());
    let mut pay = |share: Share, now: Duration| {
        assert!(share.usage.joules.raw() >= 0 && share.usage.seconds.raw() >= 0, "seed {seed}: {share:?}");
        assert!(share.usage.seconds.to_f64() <= now.as_secs_f64() + 1e-3, "seed {seed}: {share:?}");
        assert!(share.usage.joules.to_f64() <= 1e4 * now.as_secs_f64() + 1.0, "seed {seed}: {share:?}");
        assert!((0.0..=1.0).contains(&share.measured_fraction), "seed {seed}: {share:?}");
        booked += share.usage;
    };
    let mut take_reading = |meter: &mut Meter, now: Duration, watts: f64| {
        let until = Duration::from_secs(now.as_secs());
        if until > read_until {
            let joules = Joules::from_f64(watts * (until - read_until).as_secs_f64());
            meter.read(now, Reading { from: read_until, until, joules });
            (read_until, read) = (until, read + joules);
        }
    };
    for _ in 0..200 {
        now += Duration::from_millis(if random.u8(..200) == 0 {
            150_000
        } else {
            random.choice([0, 1, 20, 400]).unwrap()
        });
        let (model, some) = (random.usize(..models).to_string(), random.usize(..tickets.len().max(1)));
        match random.u8(..12) {
            0 | 1 => tickets.push(meter.admit(now, &model, plan(&mut random))),
            2 | 3 => take_reading(&mut meter, now, random.choice([1.0, 60.0, 300.0, 700.0]).unwrap()),
            4 => meter.set_server_loading(now, random.bool()),
            _ if tickets.is_empty() => {}
            5 | 6 => pay(meter.finish(now, tickets.swap_remove(some), ending(&mut random)), now),
            7 => meter.identify(&tickets[some], &model),
            _ => meter.progress(now, &tickets[some], count(&mut random).max(1), prompt(&mut random)),
        }
    }
    tickets.into_iter().for_each(|ticket| pay(meter.finish(now, ticket, ending(&mut random)), now));
    let end = Duration::from_secs(now.as_secs() + 2);
    take_reading(&mut meter, end, 60.0);
    let overhead = sum_overhead(&mut meter);
    [overhead.idle, overhead.loading, overhead.unattributed, overhead.adjustment]
        .into_iter()
        .for_each(|part| booked += part);
    assert_eq!(booked, Usage { joules: read, seconds: Seconds::from_f64(end.as_secs_f64()) }, "seed {seed}");
    assert!(meter.learned().values().all(|weights| weights.is_usable()), "seed {seed}: {:?}", meter.learned());
}

#[test]
fn the_books_balance_and_shares_stay_within_what_the_devices_can_draw() {
    // The two single seeds have counts so large that sums of them lose their precision.
    (0..60).chain([277, 1291]).for_each(run);
}

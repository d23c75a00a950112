mod closing;
mod tenant;
mod year;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use jiff::SignedDuration;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::config::Config;
use crate::ledger::Reader;
use crate::ledger::tests::{at, idle, ledger_with_rate_periods, receipt};
use crate::pricing::{Pricing, RatePeriod, RateSchedule};
use crate::receipt::{Account, Entry, Outcome, Posting, Receipt};
use crate::units::{Joules, Money, Seconds, Usage};

pub const OWNED: &str =
    "site = { pue = 1.5, region = 'FR' }\n[cost]\ncurrency = 'EUR'\nelectricity_per_kwh = 0.2\nhardware_per_hour = 6\n";

pub fn pricing(settings: &str) -> Pricing {
    Config::parse(settings, Path::new("")).unwrap().pricing
}

/// Builds a node's ledger, one entry after another.
pub struct TestLedger {
    now: Timestamp,
    schedule: RateSchedule,
    rate_periods: Vec<RatePeriod>,
    entries: Vec<Entry>,
}

impl TestLedger {
    pub fn new(start: &str, settings: &str) -> Self {
        Self { now: at(start), schedule: RateSchedule::new(pricing("")), rate_periods: Vec::new(), entries: Vec::new() }
            .set(settings)
    }

    pub fn set(mut self, settings: &str) -> Self {
        self.schedule.set_pricing(pricing(settings));
        self.rate_periods.push(RatePeriod {
            since: self.now,
            energy_source: "nvml".to_owned(),
            terms: self.schedule.pricing.terms.clone(),
        });
        self
    }

    pub fn pause(self, seconds: f64) -> Self {
        Self { now: self.now + SignedDuration::from_secs_f64(seconds), ..self }
    }

    /// Appends an entry for `payer`, an overhead account or a tenant. `edit` adjusts a tenant's receipt.
    pub fn with(self, payer: &str, seconds: f64, watts: f64, edit: impl FnOnce(&mut Receipt)) -> Self {
        let (started_at, mut node) = (self.now, self.pause(seconds));
        let ended_at = node.now - SignedDuration::from_micros(1);
        let usage = Usage { joules: Joules::from_f64(seconds * watts), seconds: Seconds::from_f64(seconds) };
        let effective = node.schedule.at(ended_at);
        let (price, rates) = (effective.rates.price(usage), Arc::clone(&effective.stated));
        node.entries.push(match Account::ALL.into_iter().find(|account| account.name() == payer) {
            Some(account) => {
                let blank = idle(0.0, ended_at).posting().unwrap().clone();
                Entry::Posting(Arc::new(Posting { account, started_at, usage, price, rates, ..blank }))
            }
            None => {
                let mut request = Receipt { started_at, usage, price, rates, ..receipt(payer, ended_at) };
                let (card, stated) = effective.card(None);
                (request.charge, request.rates) =
                    (card.and_then(|card| card.charge(request.tokens, usage.joules)), Arc::clone(stated));
                edit(&mut request);
                Entry::Receipt(Arc::new(request))
            }
        });
        node
    }

    pub fn then(self, payer: &str, seconds: f64, watts: f64) -> Self {
        self.with(payer, seconds, watts, |_| {})
    }

    pub fn close(self) -> TempDir {
        ledger_with_rate_periods(self.entries, &self.rate_periods)
    }
}

pub fn readers(ledgers: &[&TempDir]) -> Vec<Reader> {
    ledgers.iter().map(|folder| Reader::open(folder.path()).unwrap()).collect()
}

/// Calls `run` with the options for March 2026 in Paris, as of June.
pub fn with_options<T>(ledgers: &[&TempDir], run: impl FnOnce(&mut StatementOptions<'_>) -> T) -> T {
    run(&mut StatementOptions {
        sources: &Vec::from_iter(readers(ledgers).into_iter().map(Into::into)),
        zone: TimeZone::get("Europe/Paris").unwrap(),
        month: "2026-03".parse().unwrap(),
        now: at("2026-06-01T00:00:00Z"),
        by: vec![Dimension::Tenant],
        rule: None,
        currency: None,
        in_service_only: false,
        settings: &Terms::default(),
        has_rate_cards: false,
        parties: &Parties::default(),
    })
}

pub fn written(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut out = Vec::new();
    write(&mut out).unwrap();
    String::from_utf8(out).unwrap()
}

pub fn render(ledgers: &[&TempDir], format: Format, change: impl FnOnce(&mut StatementOptions<'_>)) -> String {
    with_options(ledgers, |options| {
        change(options);
        written(|out| Statement::new(BilledMonth::read(options).unwrap(), &options.by).unwrap().write(format, out))
    })
}

pub fn json(ledgers: &[&TempDir], change: impl FnOnce(&mut StatementOptions<'_>)) -> Value {
    serde_json::from_str(&render(ledgers, Format::Json, change)).unwrap()
}

pub fn overhead<'a>(statement: &'a Value, name: &str) -> &'a Value {
    statement["overhead"].as_array().unwrap().iter().find(|line| line["name"] == name).unwrap()
}

fn shares(statement: &Value) -> Value {
    statement["tenants"].as_array().unwrap().iter().map(|line| line["overhead_cost"].clone()).collect()
}

#[test]
fn ten_minutes_of_loading_before_an_hour_of_serving_are_a_seventh_of_the_rent() {
    let ledger = TestLedger::new("2026-03-10T12:00:00Z", "cost.all_in_per_hour = 6")
        .then("loading", 600.0, 90.0)
        .then("a", 3600.0, 500.0)
        .close();
    let statement = json(&[&ledger], |options| options.in_service_only = true);
    assert_eq!(
        (&overhead(&statement, "loading")["direct_cost"], &statement["total"]["direct_cost"]),
        (&json!(1), &json!(7))
    );
    assert_eq!(
        (&statement["tenants"][0]["fully_loaded_cost"], &statement["measured_fraction"]),
        (&json!(7), &json!(1))
    );
}

#[test]
fn the_calendar_is_billed_at_each_rate_for_as_long_as_it_held() {
    let node = TestLedger::new("2026-03-10T23:00:00Z", OWNED).then("a", 3600.0, 1000.0).then("idle", 3600.0, 100.0);
    let ledger = node.pause(22.0 * 3600.0).set(&OWNED.replace("= 6", "= 10")).then("b", 1800.0, 1000.0).close();
    let statement = json(&[&ledger], |_| {});
    // The month has 743 hours, since the clocks go forward.
    assert_eq!(statement["total"]["hardware_cost"], 11 * 24 * 6 + (743 - 11 * 24) * 10);
    assert_eq!(statement["total"]["electricity_cost"], 0.48);
    let unmetered = overhead(&statement, "unmetered");
    assert_eq!((&unmetered["seconds"], &unmetered["energy_joules"]), (&json!(743 * 3600 - 9000), &Value::Null));
    assert!((statement["measured_fraction"].as_f64().unwrap() - 2.5 / 743.0).abs() < 1e-9);
    let so_far = json(&[&ledger], |options| options.now = at("2026-03-11T23:00:00Z"));
    assert_eq!(so_far["total"]["hardware_cost"], 11 * 24 * 6);
}

#[test]
fn overhead_is_shared_by_the_rule_that_is_named() {
    let node = TestLedger::new("2026-03-10T12:00:00Z", "cost.all_in_per_hour = 12")
        .then("a", 900.0, 300.0)
        .then("b", 2700.0, 500.0);
    let ledger = node.then("idle", 3600.0, 100.0).close();
    for (rule, expected) in [
        (Rule::Time, [3, 9]),
        (Rule::Cost, [3, 9]),
        (Rule::Energy, [2, 10]),
        (Rule::Tokens, [6, 6]),
        (Rule::None, [0, 0]),
    ] {
        let statement = json(&[&ledger], |options| (options.rule, options.in_service_only) = (Some(rule), true));
        let (name, _) = rule.name_and_description();
        assert_eq!((shares(&statement), &statement["allocation"]), (json!(expected), &json!(name)));
    }
}

#[test]
fn peak_demand_is_the_fleets_highest_quarter_hour() {
    let settings = format!("{OWNED}peak_per_kw_month = 10");
    let node = |first, second| {
        TestLedger::new("2026-03-10T12:00:00Z", &settings).then("a", 900.0, first).then("a", 900.0, second)
    };
    // A burst of two seconds, and a request of an hour, which is not an hour's energy in one quarter.
    let ledgers =
        [node(4000.0, 3000.0).then("a", 2.0, 9000.0).close(), node(500.0, 3000.0).then("a", 3600.0, 3000.0).close()];
    let statement = json(&ledgers.each_ref(), |_| {});
    assert_eq!(
        (&statement["peak_demand_kw"], &statement["peak_demand_at"]),
        (&json!(9), &json!("2026-03-10T12:15:00Z"))
    );
    assert_eq!(overhead(&statement, "peak_demand")["direct_cost"], 90);
    assert_eq!(statement["total"]["hardware_cost"], 2 * 743 * 6);
}

#[test]
fn carbon_is_given_both_ways_with_its_factors() {
    let contract =
        "[carbon.contract]\ngrams_per_kwh = 4\nsource = 'Hydro supplier'\nyear = 2025\nbasis = 'guarantees of origin'";
    let node = |settings: &str| {
        TestLedger::new("2026-03-10T12:00:00Z", settings).then("a", 3600.0, 1000.0).then("idle", 3600.0, 200.0).close()
    };
    let statement = json(&[&node(&format!("{OWNED}{contract}"))], |_| {});
    let carbon = [
        "carbon_g_co2eq",
        "fully_loaded_carbon_g_co2eq",
        "market_carbon_g_co2eq",
        "fully_loaded_market_carbon_g_co2eq",
    ];
    assert_eq!(carbon.map(|name| statement["tenants"][0][name].as_f64().unwrap()), [66.0, 79.2, 6.0, 7.2]);
    let factors = &statement["carbon"];
    assert_eq!(
        (&factors["location_based"][0]["source"], &factors["location_based"][0]["year"]),
        (&json!("Ember, FR"), &json!(2024))
    );
    assert_eq!(factors["market_based"][0]["basis"], "guarantees of origin");
    assert!(factors["boundaries"][0].as_str().unwrap().contains("measured by nvml"));
    assert_eq!(json(&[&node(OWNED)], |_| {})["total"]["market_carbon_g_co2eq"], Value::Null);
}

#[test]
fn a_month_in_two_currencies_has_a_statement_for_each() {
    let ledger = TestLedger::new("2026-03-10T23:00:00Z", "")
        .then("a", 86_400.0, 100.0)
        .set(OWNED)
        .then("b", 60.0, 100.0)
        .close();
    let euros = json(&[&ledger], |_| {});
    let dollars = json(&[&ledger], |options| options.currency = Some("USD".to_owned()));
    assert_eq!(
        (&euros["tenants"][0]["name"], &euros["requests_in_other_currencies"]),
        (&json!("b"), &json!({"USD": 1}))
    );
    assert_eq!((&dollars["total"]["direct_cost"], &dollars["calendar_seconds"]), (&json!(0.36), &json!(11 * 86_400)));
}

#[test]
fn every_column_adds_up_exactly_in_csv_and_as_printed() {
    let units = |cell: &str, places: usize| {
        let (whole, fraction) = cell.split_once('.').unwrap_or((cell, ""));
        format!("{whole}{fraction:0<places$}").parse::<i128>().unwrap()
    };
    let adds_up = |column: Vec<i128>| column[..column.len() - 1].iter().sum::<i128>() == column[column.len() - 1];
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let kind = ["hardware_per_hour", "all_in_per_hour"][seed as usize % 2];
        let mut node = TestLedger::new(
            "2026-02-28T20:00:00Z",
            &format!("[cost]\nelectricity_per_kwh = {}\n{kind} = 1.37", random.f64() - 0.3),
        );
        for _ in 0..200 {
            let payer = random.choice(["a", "b", "c", "d", "e", "idle", "loading"]).unwrap();
            node = node.then(payer, random.f64() * 300.0, random.f64() * 700.0).pause(random.f64() * 20.0);
        }
        let (ledger, rule) = (node.close(), [Rule::Time, Rule::Energy, Rule::Equal, Rule::None][seed as usize / 3]);
        let csv = render(&[&ledger], Format::Csv, |options| options.rule = Some(rule));
        let rows: Vec<BTreeMap<String, String>> =
            csv::Reader::from_reader(csv.as_bytes()).deserialize().map(Result::unwrap).collect();
        let column = |name: &str| {
            rows.iter().filter(|row| !row[name].is_empty()).map(|row| units(&row[name], 9)).collect::<Vec<_>>()
        };
        for name in ["seconds", "direct_cost", "overhead_cost", "fully_loaded_cost", "fully_loaded_carbon_g_co2eq"] {
            assert!(adds_up(column(name)), "seed {seed}: {name}");
        }
        let by_the_hour = column(if seed % 2 == 0 { "hardware_cost" } else { "fully_loaded_cost" });
        assert_eq!(by_the_hour.last(), Some(&(743 * 1_370_000_000)), "seed {seed}");

        let text = render(&[&ledger], Format::Table, |options| options.rule = Some(rule));
        let table = text.split("\n\n").nth(2).unwrap();
        for from_the_right in 1..5 {
            let cells =
                table.lines().skip(1).map(|line| units(line.split_whitespace().nth_back(from_the_right).unwrap(), 0));
            assert!(adds_up(cells.collect()), "seed {seed}:\n{table}");
        }
    }
}

#[test]
fn a_tenants_name_stays_text() {
    let ledger = TestLedger::new("2026-03-10T12:00:00Z", OWNED).then("=<script>", 60.0, 100.0).close();
    assert!(render(&[&ledger], Format::Html, |_| {}).contains("<td>=&lt;script&gt;</td>"));
    assert!(render(&[&ledger], Format::Csv, |_| {}).contains("tenant,'=<script>,"));
}

#[test]
fn months_are_read_as_people_type_them() {
    for input in ["2026-03", " 2026/3 ", "03/2026", "March 2026", "MAR 2026", "last"] {
        let day = input.parse::<Month>().unwrap().first_day(at("2026-04-30T12:00:00Z"), &TimeZone::UTC);
        assert_eq!(day.to_string(), "2026-03-01", "{input}");
    }
    assert!(["03/04", "2026-13", "march", "26-03"].iter().all(|input| input.parse::<Month>().is_err()));
}

#[test]
fn each_model_and_operation_without_a_price_is_pointed_out_if_others_have_one() {
    let request = |model: &'static str, operation: &'static str, outcome, charge: Option<f64>| {
        move |receipt: &mut Receipt| {
            (receipt.model, receipt.operation) = (Some(model.to_owned()), operation.to_owned());
            (receipt.outcome, receipt.charge) = (outcome, charge.map(Money::from_f64));
        }
    };
    let node = |charge| {
        TestLedger::new("2026-03-10T12:00:00Z", OWNED)
            .with("a", 1.0, 100.0, request("heron", "chat", Outcome::Completed, charge))
            .with("a", 1.0, 100.0, request("heron", "chat", Outcome::Failed, None))
            .with("a", 1.0, 100.0, request("heron", "speech", Outcome::Completed, None))
            .with("a", 1.0, 100.0, request("<wren>", "chat", Outcome::Completed, None))
            .with("b", 1.0, 100.0, request("<wren>", "chat", Outcome::Completed, None))
            .close()
    };
    let (priced, free) = (node(Some(0.5)), node(None));
    let expected = json!([
        {"model": "<wren>", "operation": "chat", "requests": 2},
        {"model": "heron", "operation": "speech", "requests": 1},
    ]);
    assert_eq!(json(&[&priced], |_| {})["unpriced"], expected);
    assert!(render(&[&priced], Format::Table, |_| {}).contains("\"heron\" (speech)"));
    assert!(render(&[&priced], Format::Html, |_| {}).contains("&lt;wren&gt;"));
    assert!(render(&[&priced], Format::Csv, |_| {}).lines().next().unwrap().contains(",boundaries,unpriced,"));

    assert_eq!(json(&[&free], |_| {})["unpriced"], json!([]));
    assert_eq!(json(&[&free], |options| options.has_rate_cards = true)["unpriced"].as_array().unwrap().len(), 3);
}

#[test]
fn a_department_bears_what_its_tenants_do_under_every_rule_as_it_was_at_the_time() {
    let of = |parents: &'static [&str], user: &'static str| {
        move |receipt: &mut Receipt| {
            (receipt.parents, receipt.user) =
                (parents.iter().map(ToString::to_string).collect(), Some(user.to_owned()));
        }
    };
    let ledger = TestLedger::new("2026-03-10T12:00:00Z", OWNED)
        .with("search", 700.0, 300.0, of(&["web", "engineering"], "u1"))
        .with("search", 100.0, 500.0, of(&["web", "engineering"], "u2"))
        .with("ads", 300.0, 200.0, of(&["web", "engineering"], "u1"))
        .with("moved", 300.0, 200.0, of(&["engineering"], "u3"))
        .with("moved", 100.0, 200.0, of(&["sales"], "u3"))
        .then("sales", 50.0, 400.0)
        .close();
    for rule in [Rule::Time, Rule::Cost, Rule::Energy, Rule::Tokens, Rule::Equal, Rule::None] {
        let costs = |by: &str| {
            let statement =
                json(&[&ledger], |options| (options.by, options.rule) = (vec![by.parse().unwrap()], Some(rule)));
            let nanos = |line: &Value| (line["fully_loaded_cost"].as_f64().unwrap() * 1e9).round() as i64;
            let lines = statement["tenants"].as_array().unwrap().iter();
            lines.map(|line| (line[by].as_str().unwrap_or("").to_owned(), nanos(line))).collect::<BTreeMap<_, _>>()
        };
        let [tenants, parents, roots, users] = ["tenant", "parent", "root", "user"].map(costs);
        assert_eq!(parents["web"], tenants["search"] + tenants["ads"], "{rule:?}");
        assert_eq!(parents["engineering"] + parents["sales"], tenants["moved"], "{rule:?}");
        assert_eq!((roots["sales"], users["u3"]), (parents["sales"] + tenants["sales"], tenants["moved"]), "{rule:?}");
        assert_eq!(roots["engineering"], parents["web"] + parents["engineering"], "{rule:?}");
    }
}

#[test]
fn each_instance_is_listed_with_its_time_and_one_that_stopped_is_pointed_out() {
    let node = |name: &'static str, hours: f64| {
        let named = |receipt: &mut Receipt| receipt.instance = name.to_owned();
        TestLedger::new("2026-03-10T12:00:00Z", OWNED).with("a", hours * 3600.0, 100.0, named).close()
    };
    let (ledgers, now) = ([node("up", 3.0), node("gone", 1.0)], at("2026-03-10T15:00:05Z"));
    let statement = json(&ledgers.each_ref(), |options| (options.now, options.by) = (now, vec![Dimension::Instance]));
    let listed = |name, until, seconds, status| json!({"instance": name, "since": "2026-03-10T12:00:00Z", "until": until, "metered_seconds": seconds, "status": status});
    let expected = [
        listed("gone", "2026-03-10T13:00:00Z", 3600, "stopped"),
        listed("up", "2026-03-10T15:00:00Z", 10_800, "reporting"),
    ];
    assert_eq!(statement["instances"], json!(expected));
    assert_eq!(
        (&statement["tenants"][1]["instance"], &statement["tenants"][1]["seconds"]),
        (&json!("up"), &json!(10_800))
    );
    let text = render(&ledgers.each_ref(), Format::Table, |options| options.now = now);
    assert!(text.contains("\"gone\" has stopped reporting: its last entry is from 2026-03-10 14:00"), "{text}");
}

#[test]
fn a_month_of_unmetered_time_does_not_round_a_tenants_cost_to_nothing() {
    let ledger = TestLedger::new("2026-03-10T12:00:00Z", OWNED).then("a", 0.3, 0.0).close();
    assert!(render(&[&ledger], Format::Table, |_| {}).contains(" 0.00050 "));
}

use super::*;
use crate::correct::tests::{reprice, void};
use crate::ledger::tests::{append, block_on, entry, open};

const FORMATS: [Format; 4] = [Format::Table, Format::Json, Format::Csv, Format::Html];
const CARD: &str = "[rate_card.default]\noutput_per_million = 1000000\n";

fn march() -> TempDir {
    let node = TestLedger::new("2026-03-10T12:00:00Z", &format!("{OWNED}{CARD}"));
    node.then("a", 3600.0, 1000.0).then("b", 1800.0, 1000.0).then("idle", 3600.0, 100.0).close()
}

pub fn close(ledgers: &[&TempDir], month: &str) -> Result<Value, StatementError> {
    with_options(ledgers, |options| {
        options.month = month.parse().unwrap();
        let closed = Statement::new(BilledMonth::close(options)?, &options.by)?;
        Ok(serde_json::from_str(&written(|out| closed.write(Format::Json, out))).unwrap())
    })
}

fn month(ledgers: &[&TempDir], month: &str) -> Value {
    json(ledgers, |options| options.month = month.parse().unwrap())
}

fn nanos(value: &Value) -> i64 {
    (value.as_f64().unwrap_or(0.0) * 1e9).round() as i64
}

#[test]
fn a_closed_month_reads_the_same_whatever_happens_later() {
    let ledger = march();
    let (draft, closed) = (month(&[&ledger], "2026-03"), close(&[&ledger], "2026-03").unwrap());
    assert_eq!((&draft["number"], &closed["number"], &closed["tenants"]), (&Value::Null, &json!(1), &draft["tenants"]));
    let all_forms = |zone: &str| {
        let by_model = |options: &mut StatementOptions<'_>| {
            (options.by, options.zone) = (vec![Dimension::Model], TimeZone::get(zone).unwrap());
        };
        FORMATS.map(|format| [render(&[&ledger], format, |_| {}), render(&[&ledger], format, by_model)])
    };
    let before = all_forms("Europe/Paris");
    void(&ledger, 0);
    reprice(&ledger, "2026-03", "2026-04", &OWNED.replace("= 6", "= 9"));
    assert_eq!(all_forms("Asia/Tokyo"), before);
    assert_eq!(close(&[&ledger], "2026-03").unwrap(), closed);
    let otherwise = with_options(&[&ledger], |options| {
        options.rule = Some(Rule::Equal);
        BilledMonth::read(options).err().unwrap().to_string()
    });
    assert!(otherwise.contains("closed with --allocate time"), "{otherwise}");
    assert!(matches!(close(&[&ledger], "2026-06"), Err(StatementError::Unfinished(_))));
}

#[test]
fn corrections_and_late_entries_appear_once_in_the_next_statement() {
    let ledger = march();
    close(&[&ledger], "2026-03").unwrap();
    assert_eq!(month(&[&ledger], "2026-04")["corrections"], json!([]));
    void(&ledger, 0);
    let serving = open(&ledger);
    append(&serving, entry(receipt("late", at("2026-03-31T12:00:00Z"))));
    block_on(serving.close());

    let april = close(&[&ledger], "2026-04").unwrap();
    let [changes] = &april["corrections"].as_array().unwrap()[..] else { panic!("{april}") };
    assert_eq!((&april["number"], &changes["statement"], &changes["month"]), (&json!(2), &json!(1), &json!("2026-03")));
    assert_eq!((&changes["tenants"][0]["name"], &changes["tenants"][0]["charge"]), (&json!("a"), &json!(-10)));
    assert_eq!((&changes["tenants"][2]["name"], &changes["tenants"][2]["requests"]), (&json!("late"), &json!(1)));
    assert_eq!(april["total_with_corrections"]["charge"], -10);
    let text = render(&[&ledger], Format::Table, |options| options.month = "2026-04".parse().unwrap());
    assert!(text.contains("for statement 1, March 2026"), "{text}");
    assert_eq!(month(&[&ledger], "2026-05")["corrections"], json!([]));
}

#[test]
fn all_statements_together_bill_what_the_corrected_ledgers_come_to() {
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        // The twins are never closed, and get the same corrections.
        let ([first, late], twins) = ([march(), march()], [march(), march()]);
        let mut statements = vec![close(&[&first], "2026-03").unwrap()];
        for next in ["2026-04", "2026-05"] {
            let settings =
                format!("{}peak_per_kw_month = 4\n{CARD}", OWNED.replace("= 6", &format!("= {}", random.u8(1..9))));
            let (since, voided, node) =
                (format!("2026-03-{:02}", random.u8(1..20)), random.usize(..2), random.usize(..2));
            for ledger in [[&first, &late][node], &twins[node]] {
                void(ledger, voided);
                reprice(ledger, &since, "2026-04", &settings);
            }
            statements.push(close(&[&first, &late], next).unwrap());
        }
        let changes = statements.iter().flat_map(|statement| statement["corrections"].as_array().unwrap());
        let billed: Vec<_> = changes.filter(|changes| changes["statement"] == 1).chain([&statements[0]]).collect();
        for expected in month(&twins.each_ref(), "2026-03")["tenants"].as_array().unwrap() {
            let lines = billed.iter().flat_map(|one| one["tenants"].as_array().unwrap());
            let lines = lines.filter(|line| line["name"] == expected["name"]);
            for field in ["requests", "fully_loaded_cost", "charge", "fully_loaded_carbon_g_co2eq"] {
                let sum: i64 = lines.clone().map(|line| nanos(&line[field])).sum();
                assert_eq!(sum, nanos(&expected[field]), "seed {seed}: {field}");
            }
        }
    }
}

#[test]
fn a_ledger_that_is_no_longer_given_is_not_taken_off_the_bill() {
    let (kept, archived) = (march(), march());
    let closed = close(&[&kept, &archived], "2026-03").unwrap();
    assert_eq!(month(&[&archived], "2026-03"), closed);
    void(&kept, 1);
    let changes = &month(&[&kept], "2026-04")["corrections"][0];
    assert_eq!((&changes["total"]["charge"], &changes["total"]["direct_cost"]), (&json!(-10), &json!(0)));
}

#[test]
fn ledgers_that_were_closed_apart_are_not_billed_again_as_late() {
    let (one, other) = (march(), march());
    [&one, &other].into_iter().for_each(|ledger| drop(close(&[ledger], "2026-03").unwrap()));
    assert!(matches!(close(&[&one, &other], "2026-03"), Err(StatementError::ClosedApart(_))));
    let april = close(&[&one, &other], "2026-04").unwrap();
    assert_eq!((&april["number"], &april["corrections"]), (&json!(2), &json!([])));
}

#[test]
fn the_next_month_begins_where_a_closed_one_ended_in_any_time_zone() {
    let ledger = march();
    let closed = close(&[&ledger], "2026-03").unwrap();
    let april = json(&[&ledger], |options| (options.month, options.zone) = ("2026-04".parse().unwrap(), TimeZone::UTC));
    assert_eq!(april["since"], closed["until"]);
}

use super::closing::close;
use super::*;
use crate::correct::tests::void;

fn for_tenant(ledger: &TempDir, month: &str, name: &str, format: Format) -> Result<String, StatementError> {
    with_options(&[ledger], |options| {
        (options.month, options.by) = (month.parse().unwrap(), TenantStatement::BY.into());
        let statement = TenantStatement::new(&BilledMonth::read(options)?, name)?;
        Ok(written(|out| statement.write(format, out)))
    })
}

fn as_json(ledger: &TempDir, month: &str, name: &str) -> Value {
    serde_json::from_str(&for_tenant(ledger, month, name, Format::Json).unwrap()).unwrap()
}

/// A month in which "acme" is charged each of `charges` for another model, beside a neighbour.
fn charged(currency: &str, charges: &[f64]) -> TempDir {
    let node = TestLedger::new("2026-03-10T12:00:00Z", &OWNED.replace("EUR", currency));
    let node = charges.iter().enumerate().fold(node, |node, (index, charge)| {
        node.with("acme", 1.0, 100.0, |receipt| {
            (receipt.model, receipt.charge) = (Some(format!("m{index}")), Some(Money::from_f64(*charge)));
        })
    });
    node.with("rival", 60.0, 100.0, |receipt| receipt.model = Some("secret".to_owned())).close()
}

#[test]
fn its_lines_add_up_in_the_currencys_own_decimals_or_in_more_if_they_are_tiny() {
    for (currency, charges, expected, due) in [
        ("EUR", [1.004, 1.004, 1.004], ["1.01", "1.00", "1.00", "3.01"], "3.01 EUR"),
        ("JPY", [100.4, 200.4, 0.3], ["101", "200", "0", "301"], "301 JPY"),
        ("KWD", [1.0004, 2.0, 3.0], ["1.000", "2.000", "3.000", "6.000"], "6.000 KWD"),
        ("EUR", [0.00123, 0.0004, 0.0], ["0.0012", "0.0004", "0.0000", "0.0016"], "0.00 EUR"),
    ] {
        let text = for_tenant(&charged(currency, &charges), "2026-03", "acme", Format::Table).unwrap();
        let rows = text.split("\n\n").nth(3).unwrap().lines().skip(1);
        let mut amounts: Vec<_> = rows.map(|row| row.split_whitespace().last().unwrap()).collect();
        if charges[0] == charges[1] {
            amounts[..3].sort_by(|one, other| other.cmp(one));
        }
        assert!(amounts == expected && text.contains(due), "{text}");
    }
}

#[test]
fn it_holds_nothing_of_other_tenants() {
    let ledger = charged("EUR", &[5.0]);
    for format in [Format::Table, Format::Json, Format::Csv, Format::Html] {
        let text = for_tenant(&ledger, "2026-03", "ACME", format).unwrap();
        assert!(text.contains("acme") && ["rival", "secret", "4458"].iter().all(|word| !text.contains(word)), "{text}");
    }
    assert!(matches!(for_tenant(&ledger, "2026-03", "nobody", Format::Json), Err(StatementError::NoTenant(..))));
}

#[test]
fn without_a_rate_card_it_owes_its_fully_loaded_cost() {
    let ledger = charged("EUR", &[5.0]);
    let (own, all) = (as_json(&ledger, "2026-03", "rival"), json(&[&ledger], |_| {}));
    assert_eq!(own["total"]["exact_amount"], all["tenants"][1]["fully_loaded_cost"]);
    assert_eq!((&own["lines"][0]["priced_by"], &own["number"]), (&json!("cost"), &Value::Null));
}

#[test]
fn a_void_after_the_close_is_credited_in_the_next_one() {
    let ledger = charged("EUR", &[5.0, 2.0]);
    close(&[&ledger], "2026-03").unwrap();
    void(&ledger, 0);
    let [march, april] = ["2026-03", "2026-04"].map(|month| as_json(&ledger, month, "acme"));
    assert_eq!((&march["reference"], &march["amount_due"]), (&json!("1-acme"), &json!(7)));
    assert_eq!((&april["lines"][0]["corrects_statement"], &april["amount_due"]), (&json!(1), &json!(-5)));
}

//! A receipt has the same figures wherever it is read.

use serde_json::{Value, json};

use crate::support::*;

const RATES: &str = "instance = 'node-1'
site = { region = 'FR', pue = 1.4 }
cost = { currency = 'EUR', electricity_per_kwh = 0.2, hardware_per_hour = 3600 }";
const IN_HEADERS: [&str; 9] = [
    "id",
    "input_tokens",
    "output_tokens",
    "token_source",
    "energy_joules",
    "energy_source",
    "cost",
    "currency",
    "carbon_g_co2eq",
];

fn assert_same_in_fields(fields: &[(String, String)], receipt: &Value) {
    let own: Vec<_> =
        fields.iter().filter_map(|(name, value)| Some((name.strip_prefix("x-submeter-")?, value))).collect();
    assert_eq!(own.iter().map(|(name, _)| name.replace('-', "_")).collect::<Vec<_>>(), IN_HEADERS);
    for (name, value) in own {
        let parsed = serde_json::from_str(value).unwrap_or_else(|_| json!(value));
        assert_eq!(parsed, receipt[name.replace('-', "_")], "{name}");
    }
}

#[test]
fn headers_inline_field_lookup_and_export_agree() {
    let (server, submeter) = pair(RATES);
    let response =
        ask(&server, &submeter, &["x-submeter-tenant: acme", "x-submeter-tags: a=1,b=2", "x-submeter-receipt: inline"]);
    let mut body = response.json();
    let receipt = body.as_object_mut().unwrap().remove("submeter").unwrap();
    assert_eq!(body, serde_json::from_str::<Value>(ANSWER).unwrap());
    assert_same_in_fields(&response.headers, &receipt);
    assert_eq!(
        submeter.get(&format!("/submeter/v1/receipts/{}", response.id()), &["x-submeter-tenant: acme"]).json(),
        receipt
    );
    assert_has(&submeter.only_receipt(), receipt.clone());

    let identity = json!({"instance": "node-1", "tenant": "acme", "tags": {"a": "1", "b": "2"}, "model": "m", "operation": "chat"});
    assert_has(&receipt, identity);
    assert_has(
        &receipt,
        json!({"cached_tokens": null, "charge": null, "energy_source": "estimate", "energy_measured_fraction": 0}),
    );
    let figure = |name: &str| receipt[name].as_f64().unwrap();
    let kwh = figure("energy_joules") * 1.4 / 3.6e6;
    assert!((figure("cost") - kwh * 0.2 - figure("busy_seconds")).abs() < 2e-9, "{receipt}");
    assert!((figure("carbon_g_co2eq") - kwh * 44.0).abs() < 2e-9, "{receipt}");
}

#[test]
fn comment_trailers_and_inline_frame_of_a_stream_agree() {
    let (server, submeter) = pair(RATES);
    let (mut client, mut served) = open_stream(&server, &submeter, &["te: trailers", "x-submeter-receipt: inline"]);
    served.last_events(1).end();
    let response = client.response();
    let (receipt, text) = (response.comment(), response.text());
    assert_same_in_fields(&response.trailers, &receipt);
    let usage_frame = text.lines().find(|line| line.contains("\"usage\"")).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&usage_frame["data: ".len()..]).unwrap()["submeter"], receipt);
    assert_has(&submeter.only_receipt(), receipt);
}

#[test]
fn a_tenant_cannot_look_up_anothers_receipt() {
    let (server, submeter) = pair("");
    let path = format!("/submeter/v1/receipts/{}", ask(&server, &submeter, &["x-submeter-tenant: acme"]).id());
    for (path, headers) in
        [(path.as_str(), &["x-submeter-tenant: other"][..]), (&path, &[]), ("/submeter/v1/receipts/1", &[])]
    {
        assert_eq!(submeter.get(path, headers).status(), 404);
    }
}

#[test]
fn no_prompt_completion_or_key_is_kept() {
    let (server, mut submeter) = pair("");
    let mut client = submeter.post(CHAT, &["authorization: Bearer PRIVATE"], WHOLE.replace("Say hello", "PRIVATE"));
    server.next().json(200, &ANSWER.replace("Hello", "PRIVATE"));
    assert!(client.response().text().contains("PRIVATE"));
    submeter.stop();
    let kept = std::fs::read_dir(submeter.site.path("data")).unwrap().map(|entry| entry.unwrap().path());
    for file in kept.chain([submeter.site.path("log")]) {
        assert!(!String::from_utf8_lossy(&std::fs::read(&file).unwrap()).contains("PRIVATE"), "{file:?}");
    }
}

#[test]
fn a_callers_text_stays_text_in_reports() {
    let (server, submeter) = pair("");
    let tenant = "=HYPERLINK(\"x\",'); DROP TABLE receipts;--";
    ask(&server, &submeter, &[&format!("x-submeter-tenant: {tenant}")]);
    assert_eq!(submeter.site.report(&[])["rows"][0]["tenant"], tenant);
    let csv = submeter.site.run(&["report", "--format", "csv"]).unwrap();
    assert_eq!(csv::Reader::from_reader(csv.as_bytes()).records().next().unwrap().unwrap()[0], format!("'{tenant}"));
}

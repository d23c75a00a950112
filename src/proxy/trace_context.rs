//! The caller's place in a trace, from W3C's `traceparent`.

use http::HeaderMap;

const LONGEST_STATE: usize = 512;

pub struct TraceContext {
    pub trace_id: u128,
    pub parent_span_id: Option<u64>,
    pub state: Option<String>,
}

impl TraceContext {
    /// A request without a valid one starts a trace of its own.
    pub fn of(headers: &HeaderMap) -> Self {
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        match text("traceparent").and_then(parse) {
            Some((trace_id, parent)) => {
                let state = text("tracestate").filter(|state| state.len() <= LONGEST_STATE).map(str::to_owned);
                Self { trace_id, parent_span_id: Some(parent), state }
            }
            None => Self { trace_id: fastrand::u128(1..), parent_span_id: None, state: None },
        }
    }
}

fn parse(header: &str) -> Option<(u128, u64)> {
    let mut parts = header.split('-');
    let mut hex = |digits: usize| {
        let part =
            parts.next().filter(|part| part.len() == digits && part.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        u128::from_str_radix(part, 16).ok()
    };
    let (version, trace_id, parent, _flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    // Later versions may add fields.
    let is_valid = version != 0xff && trace_id != 0 && parent != 0 && (version > 0 || parts.next().is_none());
    is_valid.then_some((trace_id, parent as u64))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn only_a_well_formed_parent_is_followed() {
        let good = "00-000000000000000000000000000000ab-00000000000000cd-00";
        assert_eq!(parse(good), Some((0xab, 0xcd)));
        assert_eq!(parse(&format!("01{}-more", &good[2..])), Some((0xab, 0xcd)));
        for bad in [
            &good[1..],
            &good.replace("ab", "00"),
            &good.replace("cd", "+d"),
            &format!("ff{}", &good[2..]),
            &format!("{good}-more"),
        ] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
